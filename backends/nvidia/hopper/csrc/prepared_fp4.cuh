// 16-bit activations by prepared 4-bit weights. Their layout, drawn in layouts.py, already gives each lane
// what it feeds. The file that includes this has a `Scales`: those of rows r and r + 8 of a fragment.
#pragma once
#include "weight_only.cuh"

static_assert(MULTICAST_B == 1);

// Nibbles j and j + 4 of a word. A code's bits, set into a 16-bit float, are its value times a power of two:
//
//     bfloat16   s 000000ee m000000    value * 2^-126
//     float16    s 000ee m000000000    value * 2^-14
INLINE u32 decode_e2m1(u32 word, int j) {
  const int shift = j % 2 * 4;
  const u32 nibbles = word >> j / 2 * 8 & 0x000F000F << shift;
#if BFLOAT
  // One multiply makes two copies of the nibble: one for the sign, one for the magnitude.
  return nibbles * (0x1040 >> shift) & 0x81C081C0;
#else
  return (nibbles << (12 - shift) | nibbles << (9 - shift)) & 0x8E008E00;
#endif
}

template <typename Scales>
struct Fp4Weights {
  static constexpr float FACTOR = Scales::FACTOR;
  static constexpr int GRAIN = BAND_ROWS;
  static constexpr int REGISTERS = 56;  // beside the sums, to decode one fragment while another is read

  uint4 codes[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP];
  Scales scales[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP / 4];

  struct Fragment {
    uint4 codes;
    Scales scales;

    INLINE void decode(u32 (&operands)[4][4]) const {
      const u32 words[2][2] = {{codes.x, codes.y}, {codes.z, codes.w}};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          const u32 both = scales.decode(row, word);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            operands[2 * word + j / 2][j % 2 * 2 + row] =
                Scales::apply(both, word, j, decode_e2m1(words[row][word], j));
        }
      }
    }
  };

  INLINE Fragment read(int, int band, int fragment, int lane) const {
    return {codes[band][fragment][lane], scales[band][fragment][lane / 4]};
  }

  // A band has 8 bytes of codes for each column, and their map counts in those. The scales' counts in bytes.
  INLINE void copy(const TensorMap& all_codes, const TensorMap& all_scales, Barrier& full, int column,
                   const TileCoord& tile, u64 policy) {
    constexpr int COLUMNS_A_BYTE = BLOCK_K / sizeof(scales[0]);
    tma_load(codes, full, all_codes, column, tile.channel / BAND_ROWS, policy);
    tma_load(scales, full, all_scales, column / COLUMNS_A_BYTE, tile.channel / BAND_ROWS, policy);
  }
};
