// A step's weights as the A operands of four FP8 WGMMAs of 32 columns. Lane 4r + c feeds each with:
//
//                columns 4c to 4c + 3    4c + 16 to 4c + 19
//     row r              [0]                    [2]
//     row r + 8          [1]                    [3]
//
// `decode` also multiplies each row's factor by the scale that its sums still need. A step is multiplied in
// `rounds()` rounds.
#pragma once
#include "e2m1_to_e4m3.cuh"
#include "fp8_rows.cuh"
#include "prepared_fp4.cuh"

template <typename Weights, bool PAIRED>
struct Fp8Operands;

template <bool PAIRED>
struct Fp8Operands<Fp8Weights, PAIRED> {
  const u8* codes;
  u32 row, chunk;

  INLINE Fp8Operands(const Fp8Weights& weights, u32 band, u32 lane, int)
      : codes(reinterpret_cast<const u8*>(weights.pairs)),
        row(row_of<PAIRED>(band, lane / 8 % 2) + lane % 8),
        chunk(lane / 16) {}
  INLINE int rounds(int) const { return 1; }
  INLINE void decode(u32 (&operands)[4][4], float (&)[2], int, int) const {
#pragma unroll
    for (int block = 0; block < 4; ++block)
      load_matrices(operands[block], codes + swizzled(row, 2 * block + chunk));
  }
};

// MXFP4 becomes E4M3 under the largest of a row's four scales. That is exact while they span at most 2^11.
// Where they span more, each block gets a round of its own, in which the other three are zero.
template <bool PAIRED>
struct Fp8Operands<Fp4Weights<Mxfp4Scales>, PAIRED> {
  // E2M1's eight magnitudes times 2^HEADROOM, in E4M3. Halving one takes 8 from its byte.
  static constexpr u32 LOW = 0x6C686000, HIGH = 0x7C787470, HALF_LOW = 0x08080800, HALF_HIGH = 0x08080808;
  static constexpr float UNIT = 1.0f / (1 << HEADROOM);
  static constexpr u32 WIDEST_SPAN = 11;

  const Fp4Weights<Mxfp4Scales>& weights;
  u32 band, lane;
  Mxfp4Scales scales[FRAGMENTS];

  INLINE Fp8Operands(const Fp4Weights<Mxfp4Scales>& weights, u32 band, u32 lane, int columns_left)
      : weights(weights), band(band), lane(lane) {
    // The zeros past K must not widen the span.
    scales[0] = weights.read<PAIRED>(band, 0, lane).scales;
    scales[1] = weights.read<PAIRED>(band, columns_left > FRAGMENT, lane).scales;
  }

  INLINE u32 scale(int row, int block) const {
    return pick_bytes(block < 2 ? scales[0].words : scales[1].words, 0, 0x4440 + 2 * row + block % 2);
  }
  INLINE u32 largest(int row) const {
    return max(max(scale(row, 0), scale(row, 1)), max(scale(row, 2), scale(row, 3)));
  }
  INLINE u32 span(int row) const {
    return largest(row) - min(min(scale(row, 0), scale(row, 1)), min(scale(row, 2), scale(row, 3)));
  }
  // A warpgroup's four warps must agree, at a named barrier of their own.
  INLINE int rounds(int barrier) const {
    return named_barrier_any(barrier, WARPGROUP, max(span(0), span(1)) > WIDEST_SPAN) ? 4 : 1;
  }

  // The layout is that of 16-bit operands, where nibble 4h + j of lane c has the column 8j + 2c + h. This
  // takes half of the nibbles of two such lanes, and puts them in the order of their columns.
  INLINE u32 own_nibbles(u32 first, u32 second) const {
    const bool is_high = lane & 2;
    const u32 kept = pick_bytes(first, second, is_high ? 0x7362 : 0x5140);
    const u32 moved = pick_bytes(first, second, is_high ? 0x5140 : 0x7362);
    const u32 mask = is_high ? 0xF0F0F0F0 : 0x0F0F0F0F;
    return kept & mask | __funnelshift_l(moved, moved, is_high ? 28 : 4) & ~mask;
  }

  static INLINE uint2 doubled(uint2 table, u32 times) {
    return {table.x + times * HALF_LOW, table.y + times * HALF_HIGH};
  }

  INLINE void decode(u32 (&operands)[4][4], float (&factors)[2], int round, int rounds) const {
    u32 tops[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) tops[row] = rounds == 1 ? largest(row) : scale(row, round);
    const u32 both = decode_e8m0(tops[0] + 256 * tops[1]);
    uint2 tables[2];  // for a scale byte of 0
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors[row] *= widen(bfloat16{half_of(both, row)}) * UNIT;
      tables[row] = doubled({LOW, HIGH}, -tops[row]);
    }
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const u32 neighbour = lane / 4 * 4 + lane % 2 * 2;
      const uint4 a = weights.read<PAIRED>(band, fragment, neighbour).codes;
      const uint4 b = weights.read<PAIRED>(band, fragment, neighbour + 1).codes;
      const u32 words[4] = {own_nibbles(a.x, b.x), own_nibbles(a.y, b.y), own_nibbles(a.z, b.z),
                            own_nibbles(a.w, b.w)};
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int row = at / 2, block = 2 * fragment + at % 2;
        const uint2 table = doubled(tables[row], scale(row, block));
        const uint2 eight = as_e4m3(words[at], table, rounds == 1 || round == block);
        operands[block][row] = eight.x, operands[block][2 + row] = eight.y;
      }
    }
  }
};
