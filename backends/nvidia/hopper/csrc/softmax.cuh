// The softmax of the prefill's scores, which lie as WGMMA leaves them: a row in each four lanes.
#pragma once
#include "ptx.cuh"

// Below every score, but finite, so that a row with no key yet subtracts no infinities.
constexpr float NO_SCORE = -3e38f;

INLINE float infinity() { return __int_as_float(0x7F800000); }

template <typename Combine>
INLINE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}
INLINE float row_max(float x) {
  return across_row(x, [](float a, float b) { return fmaxf(a, b); });
}
INLINE float row_sum(float x) {
  return across_row(x, [](float a, float b) { return a + b; });
}

// The online softmax of a lane's two rows, in base 2. Each lane sums only its own columns.
struct Softmax {
  float factors[2], bases[2] = {NO_SCORE, NO_SCORE}, sums[2] = {}, rescales[2];
  int first_visible[2], end_visible[2];

  INLINE void mask(float (&scores)[BLOCK_N / 2], int first) const {
    const bool has_edge = first + BLOCK_N > end_visible[0] || (WINDOWED && first < first_visible[1]);
    if (!__any_sync(~0u, has_edge)) return;
    first += threadIdx.x % 4 * 2;
#pragma unroll
    for (int at = 0; at < BLOCK_N / 2; ++at) {
      const int row = at / 2 % 2, key = at / 4 * 8 + at % 2;
      if (key >= end_visible[row] - first || (WINDOWED && key < first_visible[row] - first))
        scores[at] = -infinity();
    }
  }

  // Scores in, probabilities out.
  INLINE void step(float (&scores)[BLOCK_N / 2], int first) {
    mask(scores, first);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float best[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int at = 2; at < BLOCK_N / 4; ++at)
        best[at % 2] = fmaxf(best[at % 2], scores[at / 2 * 4 + 2 * row + at % 2]);
      const float base = fmaxf(row_max(fmaxf(best[0], best[1])) * factors[row], bases[row]);
      rescales[row] = fast_exp2(bases[row] - base);
      bases[row] = base;
    }
    float own[2] = {};
#pragma unroll
    for (int at = 0; at < BLOCK_N / 2; ++at) {
      scores[at] = fast_exp2(scores[at] * factors[at / 2 % 2] - bases[at / 2 % 2]);
      own[at / 2 % 2] += scores[at];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sums[row] = sums[row] * rescales[row] + own[row];
  }
};
