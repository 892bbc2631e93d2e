// A step's weights as the A operands of four FP8 WGMMAs of 32 columns. Lane 4r + c feeds each with:
//
//                columns 4c to 4c + 3    4c + 16 to 4c + 19
//     row r              [0]                    [2]
//     row r + 8          [1]                    [3]
//
// One of these serves a whole tile. `start` begins a step, and says in how many rounds it is multiplied.
// After each `decode`, `factors` has the scales that the two rows' sums still need.
#pragma once
#include "e2m1_to_e4m3.cuh"
#include "fp8_rows.cuh"
#include "prepared_fp4.cuh"

template <typename Weights, bool PAIRED>
struct Fp8Operands;

template <bool PAIRED>
struct Fp8Operands<Fp8Weights, PAIRED> {
  const u32 band, lane;
  const float factors[2] = {1.0f, 1.0f};

  INLINE int start(const Fp8Weights&, int) { return 1; }
  INLINE void decode(u32 (&operands)[4][4], const Fp8Weights& weights, int, int) {
    const u32 row = row_of<PAIRED>(band, lane / 8 % 2) + lane % 8;
#pragma unroll
    for (int block = 0; block < 4; ++block)
      load_matrices(operands[block], reinterpret_cast<const u8*>(&weights) + swizzled(row, 2 * block + lane / 16));
  }
};

// MXFP4 becomes E4M3 under a scale of each row's, its top. That is exact for the scales from the top down to
// 2^-SPAN of it, so a top seldom has to move. Where a step's four scales span more, each block gets a round
// of its own, in which the other three are zero.
//
// The lanes keep the columns that the prepared layout gives them, and reorder_columns.cu moves the tokens'.
template <bool PAIRED>
struct Fp8Operands<Fp4Weights<Mxfp4Scales>, PAIRED> {
  using Weights = Fp4Weights<Mxfp4Scales>;
  // The table under the top. Halving an entry takes 8 from its byte, for as long as it stays normal.
  static constexpr u32 LOW = 0x6C686000, HIGH = 0x7C787470, HALF_LOW = 0x08080800, HALF_HIGH = 0x08080808;
  static constexpr u32 SPAN = 11, SPARE = 3, EACH_BYTE = 0x01010101;

  const u32 band, lane;
  u32 scales[2], tops[2] = {};  // a byte for each block
  float factors[2];
  bool has_tops = false;

  INLINE u32 scale(int row, int block) const { return pick_bytes(scales[row], 0, 0x4440 + block); }

  INLINE void set_top(int row, u32 top) {
    tops[row] = top * EACH_BYTE;
    factors[row] = widen(bfloat16{half_of(decode_e8m0(top), 0)}) * (1.0f / (1 << HEADROOM));
  }

  // A warpgroup's four warps must agree on the rounds.
  INLINE bool in_any_thread(bool own) const { return named_barrier_any(1 + band / 4, WARPGROUP, own); }

  INLINE int move_tops() {
    bool is_wide = false;
    has_tops = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 largest = max(max(scale(row, 0), scale(row, 1)), max(scale(row, 2), scale(row, 3)));
      const u32 least = min(min(scale(row, 0), scale(row, 1)), min(scale(row, 2), scale(row, 3)));
      is_wide |= largest - least > SPAN;
      // 255 is NaN. A top near 0 would take a scale near 255 for one just below it.
      const u32 top = max(min(min(largest + SPARE, least + SPAN), 254), largest);
      has_tops &= top > 2 * SPAN && top < 255;
      set_top(row, top);
    }
    if (!in_any_thread(is_wide)) return 1;
    has_tops = false;
    return 4;
  }

  INLINE int start(const Weights& weights, int columns_left) {
    // The zeros past K must not widen the span.
    const Mxfp4Scales first = weights.read<PAIRED>(0, band, 0, lane).scales;
    const Mxfp4Scales second = weights.read<PAIRED>(0, band, columns_left > FRAGMENT, lane).scales;
    u32 outside = !has_tops;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales[row] = pick_bytes(first.rows[row], second.rows[row], 0x5410);
      const u32 halvings = tops[row] - scales[row];
      outside |= (halvings | halvings + (15 - SPAN) * EACH_BYTE) & 0xF0F0F0F0;
    }
    return in_any_thread(outside) ? move_tops() : 1;
  }

  INLINE void decode(u32 (&operands)[4][4], const Weights& weights, int round, int rounds) {
    u32 halvings[2] = {tops[0] - scales[0], tops[1] - scales[1]};
    if (rounds > 1) {
      keep_branch();
#pragma unroll
      for (int row = 0; row < 2; ++row) set_top(row, scale(row, round)), halvings[row] = 0;
    }
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const uint4 codes = weights.read<PAIRED>(0, band, fragment, lane).codes;
      const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int row = at / 2, block = 2 * fragment + at % 2;
        const u32 own = pick_bytes(halvings[row], 0, 0x4440 + block);
        const uint2 eight = as_e4m3(words[at], {LOW - own * HALF_LOW, HIGH - own * HALF_HIGH});
        operands[block][row] = eight.x, operands[block][2 + row] = eight.y;
      }
    }
    if (rounds > 1) {
      keep_branch();
#pragma unroll
      for (int at = 0; at < 16; ++at) operands[at / 4][at % 4] *= at / 4 == round;
    }
  }
};
