// The activations of lowprec/activations.py, in float32.
#pragma once
#include "ptx.cuh"

struct Activation {
  enum Name { none, relu2, silu, gelu, gelu_tanh, swiglu };
  static constexpr Name NAME = ACTIVATION;
  static constexpr bool IS_GATED = NAME > relu2;

  float alpha, limit, up_offset;

  static INLINE float times_sigmoid(float x, float of) { return __fdividef(x, 1.0f + __expf(-of)); }

  INLINE float operator()(float x) const { return x < 0 ? 0.0f : x * x; }

  INLINE float operator()(float gate, float up) const {
    if (NAME == silu) return times_sigmoid(gate, gate) * up;
    if (NAME == gelu) return 0.5f * gate * (1.0f + erff(gate * 0.70710678f)) * up;
    // tanh's form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)).
    if (NAME == gelu_tanh)
      return times_sigmoid(gate, 1.59576912f * gate * (1.0f + 0.044715f * gate * gate)) * up;
    // fminf would turn NaN into the limit.
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return times_sigmoid(gate, alpha * gate) * (up + up_offset);
  }

  // For two results at once, from values that are rounded as they will be.
  template <typename... Pairs>
  INLINE u32 of_pairs(Pairs... pairs) const {
    const auto of_half = [&](int which) { return (*this)(widen(OUT{half_of(pairs, which)})...); };
    return narrow(of_half(0), of_half(1), (OUT*)nullptr);
  }
};

// A PAIRED tile has rows of the gate, and then as many of up. They give CHANNELS results for each token.
constexpr bool PAIRED = Activation::IS_GATED;
constexpr int CHANNELS = PAIRED ? BLOCK_N / 2 : BLOCK_N;
