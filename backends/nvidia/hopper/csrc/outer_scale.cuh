#pragma once
#include "ptx.cuh"

// A multiplier for each token or channel. With no values it is 1.
struct OuterScale {
  const float* values;
  i64 stride;
  bool divides;

  INLINE float at(int index) const {
    const float value = values ? values[index * stride] : 1.0f;
    return divides ? 1.0f / value : value;
  }
};
