// Prepared 4-bit weights. Their layout, drawn in layouts.py, already gives each lane what it feeds.
#pragma once
#include "fragments.cuh"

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

// Each of these has the scales of rows r and r + 8 of a fragment.

struct alignas(8) Nvfp4Scales {
  // A decoded weight is code * scale / FACTOR, which is exact in both 16-bit types.
  static constexpr float FACTOR = 128.0f;

  u32 rows[2];

  // The two E4M3 scales of a word's columns, each times the power of two that `decode_e2m1` needs.
  INLINE u32 decode(int row, int word) const {
    const u32 both = decode_e4m3(half_of(rows[row], word), (Input*)nullptr);
    return times_each(both, BFLOAT ? 0x7B007B00 : 0x58005800);  // 2^119 or 2^7
  }
  static INLINE u32 apply(u32 both, int, int j, u32 pair) { return times(pair, half_of(both, j / 2)); }
  INLINE void finish(u32 (&)[4][4]) const {}
};

// For bfloat16 alone, since float16 could not hold them.
struct alignas(4) Mxfp4Scales {
  static constexpr float FACTOR = 1.0f;

  u16 rows[2];

  // Those of both words of a row, times the 2^126 that `decode_e2m1` needs. That overflows past the byte 128.
  INLINE u32 decode(int row, int) const {
    return lesser_halves(pick_bytes(rows[row], 0, 0x4140), 128) * 128 + 0x3F003F00;
  }
  static INLINE u32 apply(u32 both, int word, int, u32 pair) { return times(pair, half_of(both, word)); }

  // So a larger scale, which is rare, takes a second multiply.
  INLINE void finish(u32 (&operands)[4][4]) const {
    if (!is_so_in_any_lane((rows[0] | rows[1]) & 0x8080)) return;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int row = at % 2, word = at / 2;
      const u16 rest = times(decode_e8m0(larger(u8(rows[row] >> 8 * word), 128)), 0x3F00);  // 0.5
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        u32& pair = operands[2 * word + j / 2][j % 2 * 2 + row];
        pair = times(pair, rest);
      }
    }
  }
};

template <typename Scales>
struct Fp4Weights {
  static constexpr float FACTOR = Scales::FACTOR;
  static constexpr int GRAIN = BAND_ROWS;
  static constexpr int REGISTERS = 56;  // beside the sums, to decode one fragment while another is read

  uint4 codes[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP];
  Scales scales[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP / 4];
  static constexpr int TMA_BYTES = sizeof(codes) + sizeof(scales);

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
      scales.finish(operands);
    }
  };

  template <bool PAIRED = false>
  INLINE Fragment read(u32 band, int fragment, int lane) const {
    if constexpr (!PAIRED) return {codes[band][fragment][lane], scales[band][fragment][lane / 4]};
    const u32 gate = band / 2, up = gate + BLOCK_N / 2 / BAND_ROWS, lower = band % 2;
    const uint2 gate_codes = reinterpret_cast<const uint2*>(&codes[gate][fragment][lane])[lower];
    const uint2 up_codes = reinterpret_cast<const uint2*>(&codes[up][fragment][lane])[lower];
    return {{gate_codes.x, gate_codes.y, up_codes.x, up_codes.y},
            {scales[gate][fragment][lane / 4].rows[lower], scales[up][fragment][lane / 4].rows[lower]}};
  }

  // The maps' box, from `channel` on, to the tile's `row`. A band has 8 bytes of codes for each column, and
  // their map counts in those. The scales' counts in bytes.
  INLINE void copy(const TensorMap& all_codes, const TensorMap& all_scales, Barrier& full, int column,
                   int channel, u64 policy, int row = 0) {
    constexpr int COLUMNS_A_BYTE = BLOCK_K / sizeof(scales[0]);
    tma_load(codes + row / BAND_ROWS, full, all_codes, column, channel / BAND_ROWS, policy);
    tma_load(scales + row / BAND_ROWS, full, all_scales, column / COLUMNS_A_BYTE, channel / BAND_ROWS,
             policy);
  }
};
