// The kernel for 4-bit `Weights`. Include it after them. MX has no global scale.
#pragma once
#include "weight_only.cuh"

static_assert(MULTICAST_B == 1);

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap codes,
            const __grid_constant__ TensorMap scales, const float* a_scale, i64 a_scale_stride, int a_divides,
            const float* w_global, i64 w_global_stride, const BIAS* bias, OUT* out, int m, int n, int k,
            int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS)
    prefetch_tensor_map(codes), prefetch_tensor_map(scales), prefetch_tensor_map(a);
  WeightOnlyGemm<Weights>::prefetch(m, n, k, tma_rows, [&](int column, const TileCoord& tile, u64 policy) {
    Weights::prefetch(codes, scales, column, tile.channel, policy);
    if (PAIRED) Weights::prefetch(codes, scales, column, n + tile.channel, policy);
  });
  WeightOnlyGemm<Weights>::run(
      a, {a_scale, a_scale_stride, a_divides != 0}, {w_global, w_global_stride, true}, bias, out, m, n, k,
      tma_rows, [&](Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        to.copy(codes, scales, full, column, tile.channel, policy);
        if (PAIRED) to.copy(codes, scales, full, column, n + tile.channel, policy, CHANNELS);
      });
}
