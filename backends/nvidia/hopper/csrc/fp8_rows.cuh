// FP8 weights that lie row by row.
#pragma once
#include "fragments.cuh"

static_assert(BLOCK_K == ROW_BYTES);

struct Fp8Weights {
  static constexpr float FACTOR = 1.0f;
  static constexpr int GRAIN = 4;  // results are stored in fours
  static constexpr int REGISTERS = 72;

  // Each 16 columns are eight pairs of codes. TMA puts them at their place xor the row modulo 8.
  u16 pairs[BLOCK_N][BLOCK_K / 16][8];

  struct Fragment {
    u16 pairs[4][4];

    INLINE void decode(u32 (&operands)[4][4]) const {
#pragma unroll
      for (int at = 0; at < 16; ++at)
        operands[at / 4][at % 4] = decode_e4m3(pairs[at / 4][at % 4], (Input*)nullptr);
    }
  };

  template <bool PAIRED = false>
  INLINE Fragment read(u32 band, int fragment, int lane) const {
    Fragment own;
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const int quarter = at / 4, row = row_of<PAIRED>(band, at % 2) + lane / 4;
      own.pairs[quarter][at % 4] = pairs[row][(4 * fragment + quarter) ^ lane / 4][at % 4 / 2 * 4 + lane % 4];
    }
    return own;
  }

  INLINE void copy(const TensorMap& codes, const TensorMap&, Barrier& full, int column, int channel,
                   u64 policy, int row = 0) {
    tma_load(pairs + row, full, codes, column, channel, policy);
  }
};
