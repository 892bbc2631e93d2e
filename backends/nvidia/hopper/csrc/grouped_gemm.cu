// The grouped GEMM of a layer of experts. It gathers its rows as it loads them, and can end in an activation.
//
// A CTA stays on its SM and takes tile after tile: up to BLOCK_M rows of one group, by BLOCK_N rows of its
// expert's weight. The weights are WGMMA's A operand, 64 rows for each of WARPGROUPS consumers. So a tile's
// tokens set only the width of its WGMMAs, and few of them cost little.
//
// Of the producer's warps, one loads the weights by TMA, one describes the tiles ahead, and two gather the
// tokens by cp.async.
//
// With FP8_INPUT the tokens are E4M3. A_GROUPED then gives each a scale for each step, and W_BAND, unless it
// is 0, gives one to each so many rows of the weight. With SCALES_SUMS their columns have the order of
// reorder_columns.cu.
#include "grouped_consumer.cuh"
#include "grouped_producer.cuh"

extern "C" __global__ __launch_bounds__((WARPGROUPS + 1) * WARPGROUP, 1) void grouped(
    const __grid_constant__ TensorMap codes,
#if HAS_BLOCK_SCALES
    const __grid_constant__ TensorMap block_scales,
#endif
    const u8* a, i64 a_stride, const float* a_scale, i64 a_scale_stride, i64 a_scale_step_stride,
    int a_divides, const float* w_scale, i64 w_scale_expert_stride, i64 w_scale_stride,
    i64 w_scale_step_stride, const BIAS* bias, const int* lines, const int* order, OUT* out, int experts,
    int n, int k, int slots_a_row, float alpha, float limit, float up_offset) {
#if !HAS_BLOCK_SCALES
  const TensorMap& block_scales = codes;
#endif
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem p{a,
                  a_stride,
                  {a_scale, 0, a_scale_stride, a_scale_step_stride},
                  {w_scale, w_scale_expert_stride, w_scale_stride, w_scale_step_stride},
                  a_divides != 0,
                  bias,
                  lines,
                  order,
                  experts,
                  n,
                  k,
                  slots_a_row};
  const u32 warp = warp_index();
  if (warp == 0 && elect_one()) {
    init_each(shared.full, 1 + GATHERERS);
    init_each(shared.empty, CONSUMER_WARPS * (A_GROUPED ? WARP : 1));
    init_each(shared.described, WARP);
    init_each(shared.finished, CONSUMER_WARPS * WARP + GATHERERS);
  }
  if (threadIdx.x == CONSUMER_WARPS * WARP) prefetch_tensor_map(codes), prefetch_tensor_map(block_scales);
  publish_barriers();
  __syncthreads();
  pdl_wait();

  if (warp < CONSUMER_WARPS) {
    RegisterBudget::for_consumer();
    Consumer consumer{shared, p, warp, threadIdx.x % WARP};
    shared.each_description([&](const Description& own) {
      if (own.steps == 0) return fill(own.tile, own.rows, n, out);
      // The shuffle tells the compiler that a whole warp has the same value.
      consumer.compute(own, __shfl_sync(~0u, own.tile.tokens, 0), {alpha, limit, up_offset}, out);
    });
    return;
  }
  RegisterBudget::for_producer();
  if (warp == CONSUMER_WARPS) {
    load_weights(shared, p, codes, block_scales);
  } else if (warp == CONSUMER_WARPS + 1) {
    describe_tiles(shared, p);
  } else {
    gather_tokens(shared, p);
  }
}
