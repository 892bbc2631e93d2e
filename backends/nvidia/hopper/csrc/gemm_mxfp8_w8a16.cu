// bfloat16 activations by MXFP8 weights, whose scales float16 could not hold.
#include "fp8_rows.cuh"
#include "weight_only.cuh"

static_assert(BFLOAT && MULTICAST_B == 1 && !PAIRED);

struct Weights {
  static constexpr float FACTOR = 1.0f;
  static constexpr int GRAIN = Fp8Weights::GRAIN;
  static constexpr int REGISTERS = Fp8Weights::REGISTERS + 4;
  static constexpr int TMA_BYTES = sizeof(Fp8Weights), BLOCK = 32;

  Fp8Weights codes;
  u16 scales[BLOCK_N][FRAGMENTS];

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

  template <bool>
  INLINE Fragment read(int band, int fragment, int lane) const {
    const int row = BAND_ROWS * band + lane / 4;
    return {codes.read(band, fragment, lane), {scales[row][fragment], scales[row + 8][fragment]}};
  }
};

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const float* a_scale,
            i64 a_scale_stride, int a_divides, const u8* w_scale, i64 w_scale_stride, const BIAS* bias,
            OUT* out, int m, int n, int k, int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(w), prefetch_tensor_map(a);
  WeightOnlyGemm<Weights>::run(
      a, {a_scale, a_scale_stride, a_divides != 0}, {}, bias, out, m, n, k, tma_rows,
      [&](Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        to.codes.copy(w, w, full, column, tile.channel, policy);
      },
      // A row has four bytes of scales for a step, and TMA copies at least 16.
      [&](Weights& to, int column, const TileCoord& tile, int lane) {
#pragma unroll 2  // a producer has 32 registers
        for (int first = 0; first < BLOCK_N; first += WARP) {
          const int channel = min(tile.channel + first + lane, n - 1);
          copy_word(to.scales[first + lane], w_scale + channel * w_scale_stride + column / Weights::BLOCK);
        }
      });
}
