// 16-bit activations by prepared NVFP4 weights. Their layout, drawn in layouts.py, already gives each lane
// what it feeds.
#include "weight_only.cuh"

static_assert(MULTICAST_B == 1);

// Two E4M3 scales, each times the power of two that `decode_pair` needs.
INLINE u32 decode_scales(u16 pair) {
  u32 both = decode_e4m3(pair, (Input*)nullptr);
  asm("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(both) : "r"(BFLOAT ? 0x7B007B00 : 0x58005800));  // 2^119 or 2^7
  return both;
}

// Nibbles j and j + 4 of a word, times `scale`. A code's bits, set into a 16-bit float, are its value times
// a power of two:
//
//     bfloat16   s 000000ee m000000    value * 2^-126
//     float16    s 000ee m000000000    value * 2^-14
INLINE u32 decode_pair(u32 word, int j, u16 scale) {
  const int shift = j % 2 * 4;
  const u32 nibbles = word >> j / 2 * 8 & 0x000F000F << shift;
#if BFLOAT
  // One multiply makes two copies of the nibble: one for the sign, one for the magnitude.
  u32 both = nibbles * (0x1040 >> shift) & 0x81C081C0;
#else
  u32 both = (nibbles << (12 - shift) | nibbles << (9 - shift)) & 0x8E008E00;
#endif
  asm("{ .reg .b32 s; mov.b32 s, {%1, %1}; mul.rn." TYPE "x2 %0, %0, s; }" : "+r"(both) : "h"(scale));
  return both;
}

struct Nvfp4Weights {
  // A decoded weight is code * scale / FACTOR, which is exact in both 16-bit types.
  static constexpr float FACTOR = 128.0f;
  static constexpr int GRAIN = BAND_ROWS;
  static constexpr int REGISTERS = 56;  // beside the sums, to decode one fragment while another is read

  uint4 codes[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP];
  uint2 scales[BLOCK_N / BAND_ROWS][FRAGMENTS][WARP / 4];

  struct Fragment {
    uint4 codes;
    uint2 scales;

    INLINE void decode(u32 (&operands)[4][4]) const {
      const u32 words[2][2] = {{codes.x, codes.y}, {codes.z, codes.w}}, rows[2] = {scales.x, scales.y};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          const u32 both = decode_scales(half_of(rows[row], word));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            operands[2 * word + j / 2][j % 2 * 2 + row] =
                decode_pair(words[row][word], j, half_of(both, j / 2));
        }
      }
    }
  };

  INLINE Fragment read(int band, int fragment, int lane) const {
    return {codes[band][fragment][lane], scales[band][fragment][lane / 4]};
  }
};

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap codes,
            const __grid_constant__ TensorMap scales, const float* a_scale, i64 a_scale_stride, int a_divides,
            const float* w_global, i64 w_global_stride, const BIAS* bias, OUT* out, int m, int n, int k,
            int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS)
    prefetch_tensor_map(codes), prefetch_tensor_map(scales), prefetch_tensor_map(a);
  WeightOnlyGemm<Nvfp4Weights>::run(
      a, {a_scale, a_scale_stride, a_divides != 0}, {w_global, w_global_stride, true}, bias, out, m, n, k,
      tma_rows, [&](Nvfp4Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        // A band has 8 bytes of codes and 1 of scales for each column, and its maps count in those.
        tma_load(to.codes, full, codes, column, tile.channel / BAND_ROWS, policy);
        tma_load(to.scales, full, scales, column, tile.channel / BAND_ROWS, policy);
      });
}
