// 16-bit activations by prepared NVFP4 weights.
#include "prepared_fp4.cuh"

struct Scales {
  // A decoded weight is code * scale / FACTOR, which is exact in both 16-bit types.
  static constexpr float FACTOR = 128.0f;

  uint2 rows;

  // The two E4M3 scales of a word's columns, each times the power of two that `decode_e2m1` needs.
  INLINE u32 decode(int row, int word) const {
    const u32 both = decode_e4m3(half_of(row ? rows.y : rows.x, word), (Input*)nullptr);
    return times_each(both, BFLOAT ? 0x7B007B00 : 0x58005800);  // 2^119 or 2^7
  }
  static INLINE u32 apply(u32 both, int, int j, u32 pair) { return times(pair, half_of(both, j / 2)); }
};
using Weights = Fp4Weights<Scales>;

#include "block_scaled_entry.cuh"
