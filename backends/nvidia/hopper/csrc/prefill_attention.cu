// Prefill attention over pages of E4M3 codes.
//
// A CTA stays on its SM and takes tile after tile of BLOCK_M rows, BLOCK_N keys a step. One producer
// warpgroup fetches the keys' codes by cp.async and widens them in shared memory, and another the values'.
// Two consumers have 64 rows each, and run a step's softmax beside the last step's second GEMM.
//
// Scores are summed from float16, which holds the codes and a scaled query exactly. Probabilities and values
// are bfloat16, so that no attention sink can push a probability out of range.
#include "prefill_producer.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr float LOG2_E = 1.44269504f;
static_assert(BLOCK_M == 64 * CONSUMERS && HEAD_SIZE % 16 == 0);

INLINE float not_a_number() { return __int_as_float(0x7FC00000); }
INLINE float usable_or_nan(float scale) {
  return scale >= 0x1p-126f && scale <= 0x1p126f ? scale : not_a_number();
}

// In parts, since one WGMMA of 256 columns needs more registers than a CTA of this size starts with.
struct Accumulator {
  static constexpr int WIDTH = smaller(BLOCK_D, 128), PARTS = BLOCK_D / WIDTH;

  float parts[PARTS][WIDTH / 2] = {};

  INLINE float& operator[](int at) { return parts[at / (WIDTH / 2)][at % (WIDTH / 2)]; }
  INLINE void pin() {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) ::pin(parts[part]);
  }
};

static_assert(sizeof(QUERY) == 2);

struct Queries {
  const QUERY* data;
  i64 token_stride, head_stride;
};

struct Outputs {
  QUERY* out;
  float *parts, *log_sums, *lse;
  const SINKS* sinks;
};

struct Consumer {
  Shared& shared;
  const u32 warpgroup;
  RingState<STAGES> keys, values;

  INLINE int row_of(int lower) const { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * lower; }

  // Each row goes to float16 over a power of two that takes it to the top of that range.
  INLINE void load_queries(const Queries& queries, const Work& work, float (&units)[2]) {
    uint2 fours[2][LANES];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const u32 row = work.first_row + row_of(lower);
      const QUERY* from = queries.data + (work.first_token + row / GROUP) * queries.token_stride +
                          (work.kv_head * GROUP + row % GROUP) * queries.head_stride + threadIdx.x % 4 * 4;
#pragma unroll
      for (int at = 0; at < LANES; ++at)
        fours[lower][at] = row < work.rows && 16 * at < HEAD_SIZE
                               ? *reinterpret_cast<const uint2*>(from + 16 * at)
                               : uint2{};
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      auto value = [&](int chunk, int which) {
        const uint2 four = fours[lower][chunk % LANES];
        return widen(QUERY{half_of(chunk < LANES ? four.x : four.y, which)});
      };
      float amax = 0x1p-60f;
#pragma unroll
      for (int at = 0; at < 2 * CHUNKS; ++at) amax = fmaxf(amax, fabsf(value(at / 2, at % 2)));
      const int unit = (__float_as_int(fminf(row_max(amax), 0x1p127f)) & 0x7F800000) - (14 << 23);
      const float inverse = __int_as_float(0x7F000000 - unit);
      units[lower] = __int_as_float(unit);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const u32 pair = narrow(value(chunk, 0) * inverse, value(chunk, 1) * inverse, (float16*)nullptr);
        u8* to = shared.queries[warpgroup].chunk(row_of(lower) % 64, chunk);
        reinterpret_cast<u32*>(to)[threadIdx.x % 4] = pair;
      }
    }
    publish_stores();
    named_barrier_sync(1 + warpgroup, WARPGROUP);
  }

  INLINE void start_scores(float (&scores)[BLOCK_N / 2]) {
    const u32 queries = descriptor_address(&shared.queries[warpgroup]);
    const u32 stage = descriptor_address(&shared.keys.stages[keys.stage]);
    pin(scores);
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < CHUNKS / 2; ++block) {
      const u32 b = stage + Operand<BLOCK_N>::offset_of_16_columns(block);
      Wgmma<BLOCK_N>::f16(scores, queries + Operand<64>::offset_of_16_columns(block), b, block > 0);
    }
    wgmma_commit();
  }

  INLINE void start_values(Accumulator& acc, u32 (&probs)[BLOCK_N / 16][4]) {
    // A transposed operand's descriptor also says how far apart the panels are.
    const u32 stage = descriptor_address(&shared.values.stages[values.stage]) | BLOCK_N * ROW_BYTES / 16
                                                                                    << 16;
    shared.of_values.full[values.stage].wait(values.parity);
    acc.pin(), pin(probs);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < BLOCK_N / 16 * acc.PARTS; ++at) {
      const int block = at / acc.PARTS, part = at % acc.PARTS;
      const u32 columns = Operand<BLOCK_N>::offset_of_16_columns(part * acc.WIDTH / 16);
      Wgmma<Accumulator::WIDTH>::bf16_transposed(acc.parts[part], probs[block],
                                                 stage + columns + block * ROW_BYTES);
    }
    wgmma_commit();
  }

  static INLINE void release(Barrier (&empty)[STAGES], RingState<STAGES>& state) {
    if (threadIdx.x % WARP == 0) empty[state.stage].arrive();
    state.advance();
  }

  static INLINE void round(u32 (&probs)[BLOCK_N / 16][4], const float (&exact)[BLOCK_N / 2]) {
#pragma unroll
    for (int at = 0; at < BLOCK_N / 4; ++at)
      probs[at / 4][at % 4] = narrow(exact[2 * at], exact[2 * at + 1], (bfloat16*)nullptr);
  }

  INLINE void mainloop(const Work& work, Softmax& softmax, Accumulator& acc) {
    u32 probs[BLOCK_N / 16][4];
    float scores[BLOCK_N / 2];
    shared.of_keys.full[keys.stage].wait(keys.parity);
    start_scores(scores);
    wgmma_wait<0>();
    pin(scores);
    release(shared.of_keys.empty, keys);
    softmax.step(scores, work.start);
    round(probs, scores);
#pragma unroll 1
    for (int first = work.start + BLOCK_N; first < work.end; first += BLOCK_N) {
      shared.of_keys.full[keys.stage].wait(keys.parity);
      start_scores(scores);
      start_values(acc, probs);
      wgmma_wait<1>();
      pin(scores);
      release(shared.of_keys.empty, keys);
      softmax.step(scores, first);
      pin(scores);
      wgmma_wait<0>();
      acc.pin(), pin(probs);
      release(shared.of_values.empty, values);
      round(probs, scores);
#pragma unroll
      for (int at = 0; at < BLOCK_D / 2; ++at) acc[at] *= softmax.rescales[at / 2 % 2];
    }
    start_values(acc, probs);
    wgmma_wait<0>();
    acc.pin(), pin(probs);
    release(shared.of_values.empty, values);
  }

  // A tile with one chunk goes to `out`, and any other to the parts, to be merged.
  INLINE void store(const Outputs& outputs, const Work& work, int heads, const Softmax& softmax,
                    Accumulator& acc, float v_scale) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float sum = row_sum(softmax.sums[lower]);
      const u32 row = work.first_row + row_of(lower), head = work.kv_head * GROUP + row % GROUP;
      if (row >= work.rows) continue;
      const bool is_whole = work.chunks == 1, is_first_lane = threadIdx.x % 4 == 0;
      const i64 place = is_whole ? i64(work.first_token + row / GROUP) * heads + head
                                 : i64(work.program) * BLOCK_M + row_of(lower);
      // What spoils a result spoils its log-sum.
      float log_sum = v_scale != v_scale ? v_scale
                      : sum == 0         ? NO_SCORE
                                         : softmax.bases[lower] + __log2f(sum);
      float share = sum == 0 ? 1.0f : __frcp_rn(sum);
      if (is_whole && outputs.sinks) {
        const float sink = widen(outputs.sinks[head]) * LOG2_E, lead = sink - log_sum;
        share *= __frcp_rn(1.0f + exp2f(lead));
        log_sum = fmaxf(log_sum, sink) + __log2f(1.0f + exp2f(-fabsf(lead)));
      }
      if (!is_whole && is_first_lane) outputs.log_sums[place] = log_sum;
      if (is_whole && outputs.lse && is_first_lane)
        outputs.lse[place] = log_sum <= NO_SCORE ? -infinity() : log_sum * (1 / LOG2_E);
#pragma unroll
      for (int at = 0; at < HEAD_SIZE / 16; ++at) {
        // The scale comes last, since over a large sum it could underflow.
        auto result = [&](int column) {
          return acc[4 * (column / 2 * LANES + at) + 2 * lower + column % 2] * share * v_scale;
        };
        const i64 offset = place * HEAD_SIZE + 16 * at + threadIdx.x % 4 * 4;
        if (is_whole) {
          *reinterpret_cast<uint2*>(outputs.out + offset) = {narrow(result(0), result(1), outputs.out),
                                                             narrow(result(2), result(3), outputs.out)};
        } else {
          *reinterpret_cast<float4*>(outputs.parts + offset) = {result(0), result(1), result(2), result(3)};
        }
      }
    }
  }
};

extern "C" __global__ __launch_bounds__((CONSUMERS + 2) * WARPGROUP, 1) void prefill(
    const QUERY* query, i64 token_stride, i64 head_stride, float softmax_scale, const u8* keys,
    i64 k_page_stride, i64 k_slot_stride, i64 k_head_stride, const float* k_scale, i64 k_scale_stride,
    const u8* values, i64 v_page_stride, i64 v_slot_stride, i64 v_head_stride, const float* v_scale,
    i64 v_scale_stride, int page_count, const TABLES* tables, i64 table_stride, const KV_LENS* kv_lens,
    const STARTS* starts, int sequences, int tokens, int capacity, int splits, int programs, int kv_heads,
    int min_rows, int window, QUERY* out, float* parts, float* log_sums, float* lse, const SINKS* sinks) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Batch batch{kv_lens, starts,   sequences, tokens,   capacity,
                    splits,  programs, kv_heads,  min_rows, window};
  if (warp_index() == 0 && elect_one()) {
    init_each(shared.of_keys.full, WARPGROUP), init_each(shared.of_values.full, WARPGROUP);
    init_each(shared.of_keys.empty, 4 * CONSUMERS), init_each(shared.of_values.empty, 4 * CONSUMERS);
  }
  __syncthreads();
  pdl_wait();

  // The shuffle tells the compiler that a whole warp has the same value.
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
  if (warpgroup >= CONSUMERS) {
    give_up_registers<40>();
    if (warpgroup == CONSUMERS) {
      const Pages pages{keys, k_page_stride, k_slot_stride, k_head_stride, page_count};
      Producer<float16>{shared.keys, shared.of_keys, pages}.run(batch, tables, table_stride);
    } else {
      const Pages pages{values, v_page_stride, v_slot_stride, v_head_stride, page_count};
      Producer<bfloat16>{shared.values, shared.of_values, pages}.run(batch, tables, table_stride);
    }
  } else {
    take_registers<216>();
    Consumer consumer{shared, warpgroup};
    batch.each_work([&](const Work& work) {
      const float factor = usable_or_nan(k_scale[work.kv_head * k_scale_stride]) * softmax_scale * LOG2_E;
      const float result_scale =
          work.is_bad ? not_a_number() : usable_or_nan(v_scale[work.kv_head * v_scale_stride]);
      Softmax softmax;
      consumer.load_queries({query, token_stride, head_stride}, work, softmax.factors);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int position = work.history + u32(work.first_row + consumer.row_of(lower)) / GROUP;
        softmax.factors[lower] *= factor;
        softmax.first_visible[lower] = position + 1 - window;
        softmax.end_visible[lower] = CAUSAL ? min(position + 1, work.end) : work.end;
      }
      Accumulator acc;
      consumer.mainloop(work, softmax, acc);
      consumer.store({out, parts, log_sums, lse, sinks}, work, kv_heads * GROUP, softmax, acc, result_scale);
    });
  }
}
