// Prefill attention over pages of E4M3 codes.
//
// A CTA stays on its SM and takes tile after tile of BLOCK_M rows, BLOCK_N keys a step. One producer
// warpgroup fetches the keys' codes by cp.async and widens them in shared memory, and another the values'.
// Two consumers have 64 rows each, and run a step's softmax beside the last step's second GEMM.
//
// Scores are summed from float16, which holds the codes and a scaled query exactly. Probabilities and values
// are bfloat16, so that no attention sink can push a probability out of range.
#include "prefill_producer.cuh"
#include "wgmma.cuh"

static_assert(BLOCK_M == 64 * CONSUMERS && WARPS == 4 * (CONSUMERS + 2));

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

struct Consumer {
  Shared& shared;
  const u32 warpgroup;
  RingState<STAGES> keys, values;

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

  INLINE void attend(const Call& call, const Work& work) {
    const float v_scale = work.is_bad ? not_a_number() : call.values.scale_or_nan(work.kv_head);
    Softmax softmax = call.start(work, [&](int lower, int chunk, u32 pair) {
      u8* to = shared.queries[warpgroup].chunk(row_of(lower) % 64, chunk);
      reinterpret_cast<u32*>(to)[threadIdx.x % 4] = pair;
    });
    publish_stores();
    named_barrier_sync(1 + warpgroup, WARPGROUP);
    Accumulator acc;
    mainloop(work, softmax, acc);
    call.outputs.store(work, call.batch.kv_heads * GROUP, softmax, v_scale,
                       [&](int lower, int at, int column) {
                         return acc[4 * (column / 2 * LANES + at) + 2 * lower + column % 2];
                       });
  }
};

INLINE void attend(const Call& call) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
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
      Producer<float16>{shared.keys, shared.of_keys, call.keys}.run(call);
    } else {
      Producer<bfloat16>{shared.values, shared.of_values, call.values}.run(call);
    }
  } else {
    take_registers<216>();
    Consumer consumer{shared, warpgroup};
    call.batch.each_work([&](const Work& work) { consumer.attend(call, work); });
  }
}
