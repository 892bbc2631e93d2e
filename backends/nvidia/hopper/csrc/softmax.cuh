// The softmax of attention's scores, which lie as the tensor cores leave them: a row in each four lanes.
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
    // With few scores, a branch would cost more than it saves.
    if (BLOCK_N > 16 && !__any_sync(~0u, has_edge)) return;
    first += threadIdx.x % 4 * 2;
#pragma unroll
    for (int at = 0; at < BLOCK_N / 2; ++at) {
      const int row = at / 2 % 2, key = at / 4 * 8 + at % 2;
      if (key >= end_visible[row] - first || (WINDOWED && key < first_visible[row] - first))
        scores[at] = -infinity();
    }
  }

  // Of the lane's own columns.
  static INLINE float best_of(const float (&scores)[BLOCK_N / 2], int row) {
    float best[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
    for (int at = 2; at < BLOCK_N / 4; ++at)
      best[at % 2] = fmaxf(best[at % 2], scores[at / 2 * 4 + 2 * row + at % 2]);
    return fmaxf(best[0], best[1]);
  }

  // A base may lag behind the best score by so many binades.
  INLINE bool is_outgrown_by(const float (&scores)[BLOCK_N / 2]) const {
    return fmaxf(best_of(scores, 0) * factors[0] - bases[0], best_of(scores, 1) * factors[1] - bases[1]) > 8;
  }

  // The caller then applies `rescales` to its accumulator.
  INLINE void raise_bases(const float (&scores)[BLOCK_N / 2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float base = fmaxf(row_max(best_of(scores, row)) * factors[row], bases[row]);
      rescales[row] = fast_exp2(bases[row] - base);
      bases[row] = base;
      sums[row] *= rescales[row];
    }
  }

  // Scores in, probabilities out.
  INLINE void exponentiate(float (&scores)[BLOCK_N / 2]) {
    float own[2] = {};
#pragma unroll
    for (int at = 0; at < BLOCK_N / 2; ++at) {
      scores[at] = fast_exp2(scores[at] * factors[at / 2 % 2] - bases[at / 2 % 2]);
      own[at / 2 % 2] += scores[at];
    }
    sums[0] += own[0], sums[1] += own[1];
  }

  INLINE void step(float (&scores)[BLOCK_N / 2], int first) {
    mask(scores, first);
    raise_bases(scores);
    exponentiate(scores);
  }
};
