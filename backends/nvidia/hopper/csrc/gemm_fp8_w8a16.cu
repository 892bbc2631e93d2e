// 16-bit activations by FP8 weights with a scale for each row or one for all.
#include "fp8_rows.cuh"
#include "weight_only.cuh"

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const float* w_scale,
            i64 w_scale_stride, const BIAS* bias, OUT* out, int m, int n, int k, int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(w), prefetch_tensor_map(a);
  WeightOnlyGemm<Fp8Weights>::run(
      a, {}, {w_scale, w_scale_stride, false}, bias, out, m, n, k, tma_rows,
      [&](Fp8Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        copy_weights(reinterpret_cast<u8*>(to.pairs), full, w, column, tile, policy);
      });
}
