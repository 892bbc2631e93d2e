// The stages of the FP8 GEMM, and a warpgroup's partial sums.
#pragma once
#include "cta.cuh"

constexpr int BAND = 128, WGMMA_N = BLOCK_N / WARPGROUPS_N;
// A warpgroup has STRIPS strips of 64 tokens by WGMMA_N channels. Fewer tokens than 64 are followed by
// weights, whose products go to rows that nobody reads.
constexpr int STRIPS = (BLOCK_M - 1) / (64 * WARPGROUPS_M) + 1, SUMS = WGMMA_N / 2;
// A tile starts at a multiple of this. Results are stored in fours.
constexpr int GRAIN = GROUPED ? WGMMA_N & -WGMMA_N : 4;
static_assert(BLOCK_K == ROW_BYTES && WGMMA_N <= BAND && BLOCK_M + BLOCK_N >= 64);
// Each warp of a persistent CTA has room for BOXES boxes of results.
constexpr int BOXES = GROUPED ? 1 : 2;
constexpr int BOX_CHANNELS = ROW_BYTES / sizeof(OUT), BOX_BYTES = 16 * ROW_BYTES;
constexpr int STAGING_BYTES = PERSISTENT ? 4 * CONSUMERS * BOXES * BOX_BYTES : 0;

struct alignas(1024) Stage {
  u8 tokens[BLOCK_M * ROW_BYTES], weights[BLOCK_N * ROW_BYTES];
#if GROUPED
  float token_scales[BLOCK_M], band_scales[4];
#endif
};
// Each lane answers for the scales that it read itself, which lets compute-sanitizer follow them.
using Fp8Cta = Cta<Stage, 8, GROUPED ? WARP : 1, STAGING_BYTES>;
// Two groups of WGMMAs in flight hide the wait for each, but take the registers of a second partial sum.
constexpr bool IN_PAIRS = (STRIPS + 2) * SUMS <= 192;
using RegisterBudget = Registers<CONSUMERS, (STRIPS + 1 + IN_PAIRS) * SUMS + 40>;

// One strip over one step. The tensor core keeps about 14 bits of a sum, so these are added in float32.
struct Part {
  float sums[SUMS], rows[2], bands[2];

  INLINE void start(u32 tokens, u32 weights) {
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      Wgmma<WGMMA_N>::e4m3(sums, tokens + 2 * quarter, weights + 2 * quarter, quarter > 0);
    wgmma_commit();
  }

  INLINE void load_row_scales(const Stage& stage, u32 row) {
#if GROUPED
    __syncwarp();  // keeps the compiler from putting these loads between the WGMMAs of a group
    rows[0] = stage.token_scales[row % BLOCK_M], rows[1] = stage.token_scales[(row + 8) % BLOCK_M];
#endif
  }

  INLINE void load_scales(const Stage& stage, u32 row, u32 band) {
    load_row_scales(stage, row);
#if GROUPED
    bands[0] = stage.band_scales[band], bands[1] = stage.band_scales[band + 1];
#endif
  }

  template <int IN_FIRST_BAND>
  INLINE void add_to(float (&total)[SUMS]) {
    pin(sums);
#pragma unroll
    for (int at = 0; at < SUMS; ++at)
      total[at] += GROUPED ? sums[at] * (bands[at / 4 * 8 >= IN_FIRST_BAND] * rows[at / 2 % 2]) : sums[at];
    pin(total);
  }
};
