// 16-bit activations by FP8 weights that lie row by row, with a scale for each row or one for all.
#include "weight_only.cuh"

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

  INLINE Fragment read(int band, int fragment, int lane) const {
    Fragment own;
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const int quarter = at / 4, row = BAND_ROWS * band + at % 2 * 8 + lane / 4;
      own.pairs[quarter][at % 4] = pairs[row][(4 * fragment + quarter) ^ lane / 4][at % 4 / 2 * 4 + lane % 4];
    }
    return own;
  }
};

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const float* w_scale,
            i64 w_scale_stride, const BIAS* bias, OUT* out, int m, int n, int k, int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(w), prefetch_tensor_map(a);
  WeightOnlyGemm<Fp8Weights>::run(
      a, {}, {w_scale, w_scale_stride, false}, bias, out, m, n, k, tma_rows,
      [&](Fp8Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        copy_weights(reinterpret_cast<u8*>(to.pairs), full, w, column, tile, policy);
      });
}
