// What the grouped GEMM's producer and consumers share.
#pragma once
#include "activations.cuh"
#include "fp8_step.cuh"
#include "grouped_schedule.cuh"

using Weights = WEIGHTS;
constexpr int SUMS = BLOCK_M / 2;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, GATHERERS = 2 * WARP;
constexpr int NEEDED_REGISTERS = SCALES_SUMS ? 3 * SUMS + 56
                                 : FP8_INPUT ? 2 * SUMS + 64
                                             : SUMS + Weights::REGISTERS;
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

constexpr int DESCRIPTIONS = BLOCK_M > 64 ? 2 : 4;
constexpr int ROOM = SHARED_BYTES - DESCRIPTIONS * sizeof(Description) - 512;
// With few tokens, a longer pipeline lets some CTAs run ahead and starve the others.
constexpr int STAGES = (BLOCK_M > 16 ? ROOM : 120 * 1024) / sizeof(Stage);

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
  INLINE int steps_of(const GroupTile& tile) const {
    return u32(tile.expert) < experts ? (k - 1) / BLOCK_K + 1 : 0;
  }
};
