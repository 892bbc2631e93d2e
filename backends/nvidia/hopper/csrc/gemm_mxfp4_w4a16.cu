// bfloat16 activations by prepared MXFP4 weights, whose scales float16 could not hold.
#include "prepared_fp4.cuh"

static_assert(BFLOAT);

struct Scales {
  static constexpr float FACTOR = 1.0f;

  u32 rows;

  // The scales of both words of a row.
  INLINE u32 decode(int row, int) const { return decode_e8m0(half_of(rows, row)); }
  // Exact for every scale. That takes two multiplies, since 2^126 * scale can overflow.
  static INLINE u32 apply(u32 both, int word, int, u32 pair) {
    return times(times_each(pair, 0x7E807E80), half_of(both, word));  // 2^126
  }
};
using Weights = Fp4Weights<Scales>;

#include "block_scaled_entry.cuh"
