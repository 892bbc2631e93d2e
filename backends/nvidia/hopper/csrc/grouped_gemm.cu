// The grouped GEMM of a layer of experts. It gathers its rows as it loads them, and can end in an activation.
//
// A CTA stays on its SM and takes tile after tile: up to BLOCK_M rows of one group, by BLOCK_N rows of its
// expert's weight. The weights are WGMMA's A operand, 64 rows for each of WARPGROUPS consumers. So a tile's
// tokens set only the width of its WGMMAs, and few of them cost little.
//
// Of the producer's warps, one loads the weights by TMA, one describes the tiles ahead, and two gather the
// tokens by cp.async.
//
// With FP8_INPUT the tokens are E4M3. A_GROUPED then gives each a scale for each step, and W_BAND, unless it
// is 0, gives one to each so many rows of the weight.
#include "activations.cuh"
#include "fp8_operands.cuh"
#include "grouped_schedule.cuh"
#include "outer_scale.cuh"

using Weights = WEIGHTS;
constexpr bool PAIRED = Activation::IS_GATED;
constexpr int CHANNELS = PAIRED ? BLOCK_N / 2 : BLOCK_N, SUMS = BLOCK_M / 2;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, GATHERERS = 2 * WARP;
constexpr int PANELS = FP8_INPUT ? 1 : FRAGMENTS;  // of ROW_BYTES, in a token's step
constexpr int NEEDED_REGISTERS = FP8_INPUT ? 2 * SUMS + 64 : SUMS + Weights::REGISTERS;
using RegisterBudget = Registers<WARPGROUPS, NEEDED_REGISTERS>;
constexpr int SPOILT = -1;
static_assert(BLOCK_N == 64 * WARPGROUPS && BLOCK_M % WIDTH_STEP == 0);

struct alignas(1024) Stage {
  u8 tokens[PANELS][BLOCK_M * ROW_BYTES];
  Weights weights;
#if A_GROUPED
  float token_scales[BLOCK_M];
#endif
};

// A tile with no tokens ends the CTA's work.
struct alignas(16) Description {
  float token_scales[BLOCK_M], channel_scales[BLOCK_N], bias[BLOCK_N];
  const u8* inputs[BLOCK_M];
#if A_GROUPED
  const float* step_scales[BLOCK_M];
#endif
  u32 rows[BLOCK_M];  // of the result
  GroupTile tile;
  int steps;
};

#ifndef PP
#define PP (BLOCK_M <= 2 * WIDTH_STEP ? 1 : 0)
#endif
#ifndef MOST_BYTES
#define MOST_BYTES (BLOCK_M > 16 ? SHARED_BYTES : 120000)
#endif
constexpr int DESCRIPTIONS = BLOCK_M > 64 ? 2 : 4;
constexpr int STAGES = smaller(SHARED_BYTES - DESCRIPTIONS * sizeof(Description) - 512, MOST_BYTES) / sizeof(Stage);

struct Shared {
  Stage stages[STAGES];
  Description descriptions[DESCRIPTIONS];
  Barrier full[STAGES], empty[STAGES], described[DESCRIPTIONS], finished[DESCRIPTIONS];

  template <typename Work>
  INLINE void each_description(Work work) {
#pragma unroll 1
    for (RingState<DESCRIPTIONS> turn;; turn.advance()) {
      described[turn.stage].wait(turn.parity);
      if (descriptions[turn.stage].tile.tokens == 0) break;
      work(descriptions[turn.stage]);
      finished[turn.stage].arrive();
    }
  }

  // Each lane answers for the scales that it read itself, which lets compute-sanitizer follow them.
  INLINE void release(int stage) {
    __syncwarp();
    if (A_GROUPED || threadIdx.x % WARP == 0) empty[stage].arrive();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);

// A part of an operand, by its strides in items.
struct Scales {
  const float* values;
  i64 expert_stride, row_stride, step_stride;
};

struct Problem {
  const u8* a;
  i64 a_stride;  // in bytes
  Scales a_scale, w_scale;
  bool a_divides;
  const BIAS* bias;
  const int *lines, *order;
  int experts, n, k, slots_a_row;

  INLINE int stack_row(int expert) const { return expert * (PAIRED ? 2 * n : n); }
  // The row of the expert's weight that the tile's `row` holds.
  INLINE int channel_of(const GroupTile& tile, u32 row) const {
    return min(tile.channel + int(row % CHANNELS), n - 1) + row / CHANNELS * n;
  }
  // Rows of no expert take no step.
  INLINE int steps_of(const GroupTile& tile) const { return u32(tile.expert) < experts ? (k - 1) / BLOCK_K + 1 : 0; }
};

INLINE void load_weights(Shared& shared, const Problem& p, const TensorMap& codes, const TensorMap& scales) {
  Schedule<CHANNELS> schedule(p.lines, p.experts + 1, p.n);
  RingState<STAGES> state;
  const u64 policy = BLOCK_M <= 64 ? evict_first() : evict_normally();
  for (GroupTile tile; schedule.next(tile); __syncwarp()) {
    if (threadIdx.x % WARP) continue;
    const int first = p.stack_row(tile.expert) + tile.channel, second = first + (PAIRED ? p.n : BLOCK_N / 2);
#pragma unroll 1
    for (int step = 0, steps = p.steps_of(tile); step < steps; ++step, state.advance()) {
      Weights& to = shared.stages[state.stage].weights;
      Barrier& full = shared.full[state.stage];
      shared.empty[state.stage].wait(state.parity ^ 1);
      full.arrive_and_expect(sizeof(Weights));
      to.copy(codes, scales, full, step * BLOCK_K, first, policy);
      to.copy(codes, scales, full, step * BLOCK_K, second, policy, BLOCK_N / 2);
    }
  }
}

INLINE void describe(Description& to, const GroupTile& tile, const Problem& p) {
  const int lane = threadIdx.x % WARP, steps = p.steps_of(tile);
  const OuterScale a{A_GROUPED || !steps ? nullptr : p.a_scale.values, p.a_scale.row_stride, p.a_divides};
  const float* w_scales = p.w_scale.values + tile.expert * p.w_scale.expert_stride;
  const OuterScale w{W_BAND || !steps || !p.w_scale.values ? nullptr : w_scales, p.w_scale.row_stride, W_DIVIDES};
#pragma unroll 2
  for (int at = lane; at < tile.tokens; at += WARP) {
    const u32 row = p.order ? p.order[tile.first_row + at] : tile.first_row + at, source = row / p.slots_a_row;
    to.rows[at] = row, to.inputs[at] = p.a + source * p.a_stride, to.token_scales[at] = a.at(source);
#if A_GROUPED
    to.step_scales[at] = p.a_scale.values + source * p.a_scale.row_stride;
#endif
  }
#pragma unroll 2
  for (int at = lane; at < BLOCK_N; at += WARP) {
    const int channel = p.channel_of(tile, at);
    to.channel_scales[at] = w.at(channel) * Weights::FACTOR;
    to.bias[at] = p.bias && steps ? widen(p.bias[p.stack_row(tile.expert) + channel]) : -0.0f;
  }
  if (lane == 0) to.tile = tile, to.steps = steps;
}

INLINE void describe_tiles(Shared& shared, const Problem& p) {
  Schedule<CHANNELS> schedule(p.lines, p.experts + 1, p.n);
  bool goes_on = true;
  for (RingState<DESCRIPTIONS> turn; goes_on; turn.advance()) {
    GroupTile tile;
    goes_on = schedule.next(tile);
    shared.finished[turn.stage].wait(turn.parity ^ 1);
    if (goes_on) {
      describe(shared.descriptions[turn.stage], tile, p);
    } else if (threadIdx.x % WARP == 0) {
      shared.descriptions[turn.stage].tile.tokens = 0;
    }
    shared.described[turn.stage].arrive();
  }
}

// Eight lanes copy a row of a panel. The rows past the tile's tokens keep whatever they held, and spoil only
// sums that nobody stores.
INLINE void gather_tokens(Shared& shared, const Problem& p) {
  constexpr int ROWS_AT_ONCE = GATHERERS / 8, BATCH = WIDTH_STEP / ROWS_AT_ONCE;
  const u32 thread = threadIdx.x % GATHERERS, top = thread / 8;
  RingState<STAGES> state;
  shared.each_description([&](const Description& own) {
    const int tokens = own.tile.tokens;
    u32 byte = thread % 8 * 16;
#pragma unroll 1
    for (int step = 0; step < own.steps; ++step, byte += PANELS * ROW_BYTES, state.advance()) {
      Stage& stage = shared.stages[state.stage];
      u8* to = stage.tokens[0] + swizzled(top, thread % 8);
      shared.empty[state.stage].wait(state.parity ^ 1);
#pragma unroll 1
      for (int first = top; first < tokens; first += WIDTH_STEP, to += WIDTH_STEP * ROW_BYTES) {
        const u8* inputs[BATCH];
#pragma unroll
        for (int at = 0; at < BATCH; ++at) inputs[at] = own.inputs[first + at * ROWS_AT_ONCE] + byte;
#pragma unroll
        for (int at = 0; at < BATCH * PANELS; ++at) {
          const int below = at / PANELS * ROWS_AT_ONCE, panel = at % PANELS;
          copy_chunk(to + (panel * BLOCK_M + below) * ROW_BYTES, inputs[at / PANELS] + panel * ROW_BYTES,
                     byte + panel * ROW_BYTES < p.k * PANELS, first + below < tokens);
        }
      }
#if A_GROUPED
#pragma unroll 1
      for (int at = thread; at < tokens; at += GATHERERS)
        copy_word(stage.token_scales + at, own.step_scales[at] + step * p.a_scale.step_stride);
#endif
      shared.full[state.stage].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}

// Rows of no expert get zeros, and those under bad offsets NaN.
INLINE void fill(const GroupTile& tile, const u32* rows, int n, OUT* out) {
  const float value = tile.expert == SPOILT ? __int_as_float(0x7FC00000) : 0.0f;
  const int channel = tile.first_own_channel + threadIdx.x % (CHANNELS / 2) * 2;
  if (channel >= n) return;
#pragma unroll 1
  for (int at = threadIdx.x / (CHANNELS / 2); at < tile.tokens; at += CONSUMER_WARPS * WARP / (CHANNELS / 2))
    *reinterpret_cast<u32*>(out + u64(rows[at]) * n + channel) = narrow(value, value, out);
}

struct Consumer {
  Shared& shared;
  const Problem& p;
  const u32 band, lane;
  RingState<STAGES> state;

  INLINE u32 tokens_address() const {
    return descriptor_address(shared.stages[0].tokens) + state.stage * (sizeof(Stage) / 16);
  }

  template <int WIDTH>
  INLINE void multiply_16_bit(float (&sums)[WIDTH / 2], const Description& own) {
    // With no registers for two fragments, a warpgroup waits for its WGMMAs and the others fill the gap.
    constexpr int PENDING = WIDTH / 2 + Weights::REGISTERS > RegisterBudget::CONSUMER ? 0 : PP;
    int previous = -1, left = p.k;
    pin(sums);
#pragma unroll 1
    do {
      const Weights& weights = shared.stages[state.stage].weights;
      shared.full[state.stage].wait(state.parity);
      multiply_fragments<WIDTH, PENDING>(
          sums, tokens_address(), [&](int fragment) { return weights.read<PAIRED>(0, band, fragment, lane); },
          [&] {
            if (previous >= 0) shared.release(previous);
          });
      previous = state.stage;
      state.advance();
    } while ((left -= BLOCK_K) > 0);
    wgmma_wait<0>();
    pin(sums);
    shared.release(previous);
  }

  // The tensor core keeps about 14 bits of a sum, so each step's is added in float32.
  template <int WIDTH, typename Codes = Weights>
  INLINE void multiply_fp8(float (&sums)[WIDTH / 2], const Description& own) {
    const float* w_scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      w_scales[row] = p.w_scale.values + own.tile.expert * p.w_scale.expert_stride +
                      p.channel_of(own.tile, row_of<PAIRED>(band, row) + lane / 4) / larger(W_BAND, 1) *
                          p.w_scale.row_stride;
    Fp8Operands<Codes, PAIRED> codes{band, lane};
#pragma unroll 1
    for (int left = p.k; left > 0; left -= BLOCK_K, state.advance()) {
      float factors[2] = {W_BAND ? *w_scales[0] : 1.0f, W_BAND ? *w_scales[1] : 1.0f};
      w_scales[0] += p.w_scale.step_stride, w_scales[1] += p.w_scale.step_stride;
      const Stage& stage = shared.stages[state.stage];
      shared.full[state.stage].wait(state.parity);
      const int rounds = codes.start(stage.weights, left);
      int round = 0;
#pragma unroll 1
      do {
        u32 operands[4][4];
        float part[WIDTH / 2];
        codes.decode(operands, stage.weights, round, rounds);
        const float scales[2] = {factors[0] * codes.factors[0], factors[1] * codes.factors[1]};
        pin(operands), pin(part);
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < 4; ++block)
          Wgmma<WIDTH>::e4m3(part, operands[block], tokens_address() + 2 * block, block > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(part);
#pragma unroll
        for (int at = 0; at < WIDTH / 2; ++at) {
#if A_GROUPED
          const float2 pair = reinterpret_cast<const float2*>(stage.token_scales)[at / 4 * 4 + lane % 4];
          sums[at] += part[at] * (scales[at / 2 % 2] * (at % 2 ? pair.y : pair.x));
#else
          sums[at] += part[at] * scales[at / 2 % 2];
#endif
        }
      } while (++round < rounds);
      shared.release(state.stage);
    }
  }

  // Scale, add the bias and round. An activation starts from those rounded values, and is rounded again.
  template <int WIDTH>
  INLINE void store(float (&sums)[WIDTH / 2], const Description& own, int tokens, Activation activation, OUT* out) {
    const u32 rows[2] = {row_of<PAIRED>(band, 0) + lane / 4, row_of<PAIRED>(band, 1) + lane / 4};
    const float scales[2] = {own.channel_scales[rows[0]], own.channel_scales[rows[1]]};
    const float offsets[2] = {own.bias[rows[0]], own.bias[rows[1]]};
    const int channel = own.tile.channel + row_of<PAIRED>(band, 0) + (PAIRED ? lane % 4 * 2 : first_of_four(lane));
    const int stored = channel >= own.tile.first_own_channel && channel < p.n ? tokens - lane / 4 : 0;
    auto value = [](u32 pair, int which) { return widen(OUT{half_of(pair, which)}); };
#pragma unroll
    for (int token = 0; token < WIDTH; token += 8) {
      const float2 factors = *reinterpret_cast<const float2*>(own.token_scales + token + lane % 4 * 2);
      OUT* to = out + u64(own.rows[token + lane / 4]) * u32(p.n) + channel;
      u32 pairs[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* x = sums + token / 2 + 2 * row;
        pairs[row] = narrow(x[0] * factors.x * scales[row] + offsets[row],
                            x[1] * factors.y * scales[row] + offsets[row], out);
        if (Activation::NAME == Activation::relu2)
          pairs[row] = narrow(activation(value(pairs[row], 0)), activation(value(pairs[row], 1)), out);
      }
      if constexpr (PAIRED) {
        const u32 two = transpose(narrow(activation(value(pairs[0], 0), value(pairs[1], 0)),
                                         activation(value(pairs[0], 1), value(pairs[1], 1)), out));
        if (token < stored) *reinterpret_cast<u32*>(to) = two;
      } else {
        const uint2 four = by_token(pairs[0], pairs[1], lane);
        if (token < stored) *reinterpret_cast<uint2*>(to) = four;
      }
    }
  }

  // With the narrowest WGMMAs that hold the tile's tokens. Were the widths to share one epilogue, the compiler
  // would serialize them.
  template <int WIDTH = BLOCK_M>
  INLINE void compute(const Description& own, int tokens, Activation activation, OUT* out) {
    if constexpr (WIDTH > WIDTH_STEP) {
      if (tokens <= WIDTH - WIDTH_STEP) return compute<WIDTH - WIDTH_STEP>(own, tokens, activation, out);
    }
    float sums[WIDTH / 2] = {};
    if constexpr (FP8_INPUT) {
      multiply_fp8<WIDTH>(sums, own);
    } else {
      multiply_16_bit<WIDTH>(sums, own);
    }
    store<WIDTH>(sums, own, tokens, activation, out);
  }
};

extern "C" __global__ __launch_bounds__((WARPGROUPS + 1) * WARPGROUP, 1) void grouped(
    const __grid_constant__ TensorMap codes,
#if HAS_BLOCK_SCALES
    const __grid_constant__ TensorMap block_scales,
#endif
    const u8* a, i64 a_stride, const float* a_scale, i64 a_scale_stride, i64 a_scale_step_stride, int a_divides,
    const float* w_scale, i64 w_scale_expert_stride, i64 w_scale_stride, i64 w_scale_step_stride,
    const BIAS* bias, const int* lines, const int* order, OUT* out, int experts, int n, int k, int slots_a_row,
    float alpha, float limit, float up_offset) {
#if !HAS_BLOCK_SCALES
  const TensorMap& block_scales = codes;
#endif
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem p{a,
                  a_stride,
                  {a_scale, 0, a_scale_stride, a_scale_step_stride},
                  {w_scale, w_scale_expert_stride, w_scale_stride, w_scale_step_stride},
                  a_divides != 0,
                  bias,
                  lines,
                  order,
                  experts,
                  n,
                  k,
                  slots_a_row};
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1 + GATHERERS);
    shared.empty[threadIdx.x].init(CONSUMER_WARPS * (A_GROUPED ? WARP : 1));
  }
  if (threadIdx.x < DESCRIPTIONS) {
    shared.described[threadIdx.x].init(WARP);
    shared.finished[threadIdx.x].init(CONSUMER_WARPS * WARP + GATHERERS);
  }
  if (threadIdx.x == CONSUMER_WARPS * WARP) prefetch_tensor_map(codes), prefetch_tensor_map(block_scales);
  publish_barriers();
  __syncthreads();
  pdl_wait();

  // The shuffles tell the compiler that a whole warp has the same value.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < CONSUMER_WARPS) {
    RegisterBudget::for_consumer();
    Consumer consumer{shared, p, warp, threadIdx.x % WARP};
    shared.each_description([&](const Description& own) {
      if (own.steps == 0) return fill(own.tile, own.rows, n, out);
      consumer.compute(own, __shfl_sync(~0u, own.tile.tokens, 0), {alpha, limit, up_offset}, out);
    });
    return;
  }
  RegisterBudget::for_producer();
  if (warp == CONSUMER_WARPS) {
    load_weights(shared, p, codes, block_scales);
  } else if (warp == CONSUMER_WARPS + 1) {
    describe_tiles(shared, p);
  } else {
    gather_tokens(shared, p);
  }
}
