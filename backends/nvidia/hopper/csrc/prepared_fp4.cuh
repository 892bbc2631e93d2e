// Prepared 4-bit weights. Their layout, drawn in layouts.py, already gives each lane what it feeds.
#pragma once
#include "fragments.cuh"

// Nibbles j and j + 4 of a word. A code's bits, set into a 16-bit float, are its value times a power of two:
//
//     bfloat16   s 000000ee m000000    value * 2^-126
//     float16    s 000ee m000000000    value * 2^-14
INLINE u32 decode_e2m1(u32 word, int j) {
  const int shift = j % 2 * 4;
#if BFLOAT
  // A byte's two nibbles share the first step, which turns SEEMseem into S...s..E EM.eem..
  const u32 apart = select_bits(0x88008800, j < 2 ? word << 8 : word, j < 2 ? word << 2 : word >> 6);
  return apart << (4 - shift) & 0x81C081C0;
#else
  const u32 nibbles = word >> j / 2 * 8 & 0x000F000F << shift;
  return (nibbles << (12 - shift) | nibbles << (9 - shift)) & 0x8E008E00;
#endif
}

// A lane's four words as operands. They have 32 columns each: two words of row r, and two of row r + 8.
// `scaled(pair, word, block)` multiplies a pair from one of a word's two blocks of 16 columns.
template <typename Scaled>
INLINE void decode_words(uint4 codes, u32 (&operands)[4][4], Scaled scaled) {
  const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const int word = at / 4, j = at % 4;
    operands[word % 2 * 2 + j / 2][j % 2 * 2 + word / 2] = scaled(decode_e2m1(words[word], j), word, j / 2);
  }
}

// Each of these is a lane's share of a fragment's scales. It is read from those of rows r and r + 8.

// The four lanes of a row each decode the scales of one word, and then trade them.
struct Nvfp4Scales {
  // A decoded weight is code * scale / FACTOR, which is exact in both 16-bit types.
  static constexpr float FACTOR = 128.0f;
  struct Row {
    u16 words[2];
  };

  u16 own;

  static INLINE Nvfp4Scales read(const Row* first, int apart, int lane) {
    return {first[lane / 2 % 2 * apart].words[lane % 2]};
  }

  INLINE void decode(uint4 codes, u32 (&operands)[4][4]) const {
    // Times the power of two that `decode_e2m1` needs: 2^119 or 2^7.
    const u32 both = times_each(decode_e4m3(own, (Input*)nullptr), BFLOAT ? 0x7B007B00 : 0x58005800);
    u32 factors[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) factors[word] = from_lane_of_four(both, word);
    decode_words(codes, operands,
                 [&](u32 pair, int word, int block) { return times(pair, half_of(factors[word], block)); });
  }
};

// For bfloat16 alone, since float16 could not hold them.
struct Mxfp4Scales {
  static constexpr float FACTOR = 1.0f;
  using Row = u16;

  u32 words;  // a byte for each

  static INLINE Mxfp4Scales read(const Row* first, int apart, int) {
    return {apart == 1 ? *reinterpret_cast<const u32*>(first) : pick_bytes(first[0], first[apart], 0x5410)};
  }

  INLINE u16 of_row(int row) const { return half_of(words, row); }

  // The 2^126 that `decode_e2m1` needs goes into the scale. That overflows past the byte 128, so a larger
  // scale, which is rare, takes a second multiply.
  INLINE void decode(uint4 codes, u32 (&operands)[4][4]) const {
    const bool is_large = is_so_in_any_lane(words & 0x80808080);
    u32 factors[2] = {pick_bytes(words, 0, 0x4140) * 128 + 0x3F003F00,
                      pick_bytes(words, 0, 0x4342) * 128 + 0x3F003F00};
    if (is_large) {
      const u32 rows[2] = {decode_e8m0(of_row(0)), decode_e8m0(of_row(1))};
      decode_words(codes, operands, [&](u32 pair, int word, int) {
        return times(times(pair, 0x7E80), half_of(rows[word / 2], word % 2));
      });
    } else {
      decode_words(codes, operands, [&](u32 pair, int word, int) {
        return times(pair, half_of(factors[word / 2], word % 2));
      });
    }
  }
};

template <typename Scales>
struct Fp4Weights {
  static constexpr float FACTOR = Scales::FACTOR;
  static constexpr int GRAIN = BAND_ROWS;
  static constexpr int REGISTERS = 56;  // beside the sums, to decode one fragment while another is read

  uint4 codes[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP];
  typename Scales::Row scales[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP / 4][2];

  struct Fragment {
    uint4 codes;
    Scales scales;

    INLINE void decode(u32 (&operands)[4][4]) const { scales.decode(codes, operands); }
  };

  template <bool PAIRED = false>
  INLINE Fragment read(u32 band, int fragment, u32 lane) const {
    if constexpr (!PAIRED)
      return {codes[band][fragment][lane], Scales::read(scales[band][fragment][lane / 4], 1, lane)};
    constexpr int HALF_TILE = sizeof(scales) / sizeof(typename Scales::Row) / 2;
    const u32 gate = band / 2, up = gate + BLOCK_N / 2 / BAND_ROWS, lower = band % 2;
    const uint2 gate_codes = reinterpret_cast<const uint2*>(&codes[gate][fragment][lane])[lower];
    const uint2 up_codes = reinterpret_cast<const uint2*>(&codes[up][fragment][lane])[lower];
    return {{gate_codes.x, gate_codes.y, up_codes.x, up_codes.y},
            Scales::read(scales[gate][fragment][lane / 4] + lower, HALF_TILE, lane)};
  }

  static constexpr int COLUMNS_A_BYTE = BLOCK_K / sizeof(scales[0]);

  // The maps' box, from `channel` on, to the tile's `row`. A band has 8 bytes of codes for each column, and
  // their map counts in those. The scales' counts in bytes.
  INLINE void copy(const TensorMap& all_codes, const TensorMap& all_scales, Barrier& full, int column,
                   int channel, u64 policy, int row = 0) {
    tma_load(codes + row / BAND_ROWS, full, all_codes, column, channel / BAND_ROWS, policy);
    tma_load(scales + row / BAND_ROWS, full, all_scales, column / COLUMNS_A_BYTE, channel / BAND_ROWS,
             policy);
  }
  static INLINE void prefetch(const TensorMap& all_codes, const TensorMap& all_scales, int column,
                              int channel, u64 policy) {
    tma_prefetch(all_codes, column, channel / BAND_ROWS, policy);
    tma_prefetch(all_scales, column / COLUMNS_A_BYTE, channel / BAND_ROWS, policy);
  }
};
