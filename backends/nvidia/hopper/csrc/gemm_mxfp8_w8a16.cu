// bfloat16 activations by MXFP8 weights, whose scales float16 could not hold.
#include "fp8_rows.cuh"

static_assert(BFLOAT);

struct Weights {
  static constexpr float FACTOR = 1.0f;
  static constexpr int GRAIN = Fp8Weights::GRAIN;
  static constexpr int REGISTERS = Fp8Weights::REGISTERS + 4;
  // TMA copies at least 16 bytes of a row, which are the scales of this many steps.
  static constexpr int BLOCK = 32, SCALE_STEPS = 16 * BLOCK / BLOCK_K;

  Fp8Weights codes;
  u16 scales[BLOCK_N][SCALE_STEPS][FRAGMENTS];

  struct Fragment {
    Fp8Weights::Fragment codes;
    u16 scales[2];

    INLINE void decode(u32 (&operands)[4][4]) const {
      const u32 rows[2] = {decode_e8m0(scales[0]), decode_e8m0(scales[1])};
      codes.decode(operands);
#pragma unroll
      for (int at = 0; at < 16; ++at)
        operands[at / 4][at % 4] = times(operands[at / 4][at % 4], half_of(rows[at % 2], at / 8));
    }
  };

  INLINE Fragment read(int step, int band, int fragment, int lane) const {
    const int row = BAND_ROWS * band + lane / 4, within = u32(step) % SCALE_STEPS;
    return {codes.read(step, band, fragment, lane),
            {scales[row][within][fragment], scales[row + 8][within][fragment]}};
  }

  INLINE void copy(const TensorMap& all_codes, const TensorMap& all_scales, Barrier& full, int column,
                   int channel, u64 policy) {
    codes.copy(all_codes, all_scales, full, column, channel, policy);
    tma_load(scales, full, all_scales, column / BLOCK & -16, channel, policy);
  }
};

#include "block_scaled_entry.cuh"
