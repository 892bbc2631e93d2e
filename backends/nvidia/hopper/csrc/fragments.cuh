// 16-bit activations by weights that are dequantized in registers. They are WGMMA's A operand, of 64 rows.
//
// A warp decodes a band of 16 channels, 64 columns at a time, while WGMMA multiplies the 64 before.
// `Weights` is their part of a stage. Its `read` gives a lane's Fragment, whose `decode` gives the operands
// of four WGMMAs of 16 columns. Lane 4r + c feeds each with these pairs:
//
//                columns 2c, 2c + 1    2c + 8, 2c + 9
//     row r             [0]                 [2]
//     row r + 8         [1]                 [3]
#pragma once
#include "wgmma.cuh"

constexpr int FRAGMENT = 64, FRAGMENTS = BLOCK_K / FRAGMENT, BAND_ROWS = 16;
static_assert(FRAGMENTS == 2);

#if BFLOAT
#define TYPE "bf16"
using Input = bfloat16;
#else
#define TYPE "f16"
using Input = float16;
#endif

// Two Inputs times two others, or times one.
INLINE u32 times_each(u32 both, u32 factors) {
  asm("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(both) : "r"(factors));
  return both;
}
INLINE u32 times(u32 both, u16 factor) {
  asm("{ .reg .b32 s; mov.b32 s, {%1, %1}; mul.rn." TYPE "x2 %0, %0, s; }" : "+r"(both) : "h"(factor));
  return both;
}

// The tile's row that a warp has as its row 0 or, with `lower`, as its row 8. In a PAIRED tile it has eight
// of the gate's and eight of up's.
template <bool PAIRED>
INLINE u32 row_of(u32 band, u32 lower) {
  return PAIRED ? lower * (BLOCK_N / 2) + 8 * band : BAND_ROWS * band + 8 * lower;
}

// One step, for WIDTH tokens. It returns with PENDING fragments still running, and calls `last_step_is_done`
// once it knows that.
template <int WIDTH, int PENDING, typename Read, typename Done, int SUMS>
INLINE void multiply_fragments(float (&sums)[SUMS], u32 tokens, Read read, Done last_step_is_done) {
  auto codes = read(0);
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment, tokens += BLOCK_M * ROW_BYTES / 16) {
    u32 operands[4][4];
    codes.decode(operands);
    if (fragment + 1 < FRAGMENTS) codes = read(fragment + 1);
    pin(operands);
    wgmma_fence();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if constexpr (BFLOAT) {
        Wgmma<WIDTH>::bf16(sums, operands[quarter], tokens + 2 * quarter);
      } else {
        Wgmma<WIDTH>::f16(sums, operands[quarter], tokens + 2 * quarter);
      }
    }
    wgmma_commit();
    wgmma_wait<PENDING>();
    if (fragment == 0) last_step_is_done();
  }
}

// The same step for eight tokens by mma.sync, whose operands and sums lie as WGMMA's do. A warp then waits
// for no other. It must load the tokens itself, which costs more than that saves if there are more.
// Release its stage a step late: the loads are then surely done, so that TMA cannot overtake them.
template <typename Read>
INLINE void multiply_eight(float (&sums)[4], const u8* tokens, u32 lane, Read read) {
  const decltype(read(0)) codes[FRAGMENTS] = {read(0), read(1)};
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment, tokens += BLOCK_M * ROW_BYTES) {
    u32 operands[4][4], pairs[2][4];
    load_matrices(pairs[0], tokens + swizzled(lane % 8, lane / 8));
    load_matrices(pairs[1], tokens + swizzled(lane % 8, lane / 8 + 4));
    codes[fragment].decode(operands);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      mma_sync(sums, operands[quarter], pairs[quarter / 2] + quarter % 2 * 2, (Input*)nullptr);
  }
}

// The warp has a pair of tokens for each of its two rows of channels. A lane trades them for four channels
// of the token lane / 4, which start at `first_of_four(lane)`.
INLINE uint2 by_token(u32 upper, u32 lower, int lane) {
  upper = transpose(upper), lower = transpose(lower);
  const u32 traded = __shfl_xor_sync(~0u, lane % 2 ? upper : lower, 1);
  return lane % 2 ? uint2{traded, lower} : uint2{upper, traded};
}
INLINE int first_of_four(int lane) { return lane % 2 * 8 + lane % 4 / 2 * 4; }
