// One step of E4M3 tokens by the weights of fp8_operands.cuh, for the dense and the grouped GEMM.
#pragma once
#include "fp8_operands.cuh"

constexpr int PANELS = FP8_INPUT ? 1 : FRAGMENTS;  // of ROW_BYTES, in a token's step

// Consumer warpgroups that DECODE take the tensor cores in turn, so that one decodes while another
// multiplies. Left alone, they keep in step.
template <bool DECODE>
struct Turns {
  static constexpr int FIRST_BARRIER = 4, MOST_WARPGROUPS = 4;
  int own, next;

  INLINE Turns(int place, int count) : own(FIRST_BARRIER + place), next(FIRST_BARRIER + (place + 1) % count) {
    if (next == FIRST_BARRIER) pass();
  }
  INLINE void take() const {
    if (DECODE) named_barrier_sync(own, 2 * WARPGROUP);
  }
  INLINE void pass() const {
    if (DECODE) named_barrier_arrive(next, 2 * WARPGROUP);
  }
  INLINE int private_barrier() const { return own + MOST_WARPGROUPS; }
};

// The tensor core keeps about 14 bits of a sum, so the step's sums are added in float32, for PIECE of the
// WIDTH tokens at a time. `factors` has one for each row, and `scaled(factor, at)` is that of `sums[at]`.
template <int WIDTH, int PIECE, typename Operands, bool DECODE, typename Scaled>
INLINE void multiply_fp8_step(float (&sums)[WIDTH / 2], const Operands& codes, u32 tokens,
                              const Turns<DECODE>& turns, const float (&factors)[2], Scaled scaled) {
  u32 operands[4][4];
  float scales[2];
  const auto decode = [&](int round, int rounds) {
    scales[0] = factors[0], scales[1] = factors[1];
    codes.decode(operands, scales, round, rounds);
  };
  // Nearly every step has one round, and decoding for that needs no word from the other warps.
  decode(0, 1);
  pin(operands);
  const int rounds = codes.rounds(turns.private_barrier());
  turns.take();
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    if (__builtin_expect(rounds > 1, false)) decode(round, rounds);
    pin(operands);
#pragma unroll
    for (int first = 0; first < WIDTH; first += PIECE) {
      float part[PIECE / 2];
      pin(part);
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < 4; ++block)
        Wgmma<PIECE>::e4m3(part, operands[block], tokens + first * ROW_BYTES / 16 + 2 * block, block > 0);
      wgmma_commit();
      if (round == 0 && first + PIECE == WIDTH) turns.pass();
      wgmma_wait<0>();
      pin(part);
#pragma unroll
      for (int at = first / 2; at < (first + PIECE) / 2; ++at)
        sums[at] += part[at - first / 2] * scaled(scales[at / 2 % 2], at);
      // Or the next piece would start first, and need registers of its own.
      if (PIECE < WIDTH) pin(sums);
    }
  }
}
