// FP8 activations by FP8 weights, both row by row. The tokens are WGMMA's A operand, of 64 rows.
//
// With GROUPED, a has a scale for each 128 of a row and w one for each 128 by 128. Otherwise each has one
// for a row, or one for all.
#include "fp8_parts.cuh"
#include "fp8_persistent.cuh"

// A warpgroup's channels may cross from one band of scales into the next. Choosing between the two at run
// time costs a sixth of the speed, so there is a loop for each place where that can happen.
template <int IN_FIRST_BAND = WGMMA_N>
INLINE void mainloop(Fp8Cta& cta, Fp8Cta::PipelineState& state, const TileCoord& tile, const WarpRole& role,
                     float (&sums)[STRIPS][SUMS]) {
  const u32 top = role.warpgroup_m * STRIPS * 64, left = role.warpgroup_n * WGMMA_N,
            start = u32(tile.channel) % BAND + left;
  if constexpr (GROUPED && IN_FIRST_BAND > GRAIN) {
    if (BAND - start % BAND < IN_FIRST_BAND)
      return mainloop<IN_FIRST_BAND - GRAIN>(cta, state, tile, role, sums);
  }
  const u32 tokens = descriptor_address(cta.stages[0].tokens + top * ROW_BYTES);
  const u32 weights = descriptor_address(cta.stages[0].weights + left * ROW_BYTES);
  auto start_part = [&](Part& part, int stage, int strip) {
    const u32 offset = stage * (sizeof(Stage) / 16);
    part.load_scales(cta.stages[stage], top + 64 * strip + 16 * role.warp + role.lane / 4, start / BAND);
    part.start(tokens + offset + strip * (64 * ROW_BYTES / 16), weights + offset);
  };

  int done = role.warpgroup_k;
  bool ready = false;
  auto next_stage = [&] {
    const int stage = state.stage;
    if (!ready) cta.full[stage].wait(state.parity);
    state.advance(WARPGROUPS_K), ready = false;
    return stage;
  };
  // Asking while the tensor core works takes the barrier's delay out of the gap between two WGMMAs.
  auto look_ahead = [&] { ready = cta.full[state.stage].has_passed(state.parity); };

  if constexpr (IN_PAIRS) {
    constexpr int STEPS = 2 / STRIPS;
#pragma unroll 1
    for (; done + (STEPS - 1) * WARPGROUPS_K < tile.steps; done += STEPS * WARPGROUPS_K) {
      Part first, second;
      const int stage = next_stage();
      start_part(first, stage, 0);
      const int other = STEPS == 2 ? next_stage() : stage;
      start_part(second, other, STRIPS - 1);
      wgmma_wait<1>();
      if (STEPS == 2) cta.release(stage, done, tile, role);
      first.add_to<IN_FIRST_BAND>(sums[0]);
      look_ahead();
      wgmma_wait<0>();
      cta.release(other, done + (STEPS - 1) * WARPGROUPS_K, tile, role);
      second.add_to<IN_FIRST_BAND>(sums[STRIPS - 1]);
    }
  }
  if constexpr (!IN_PAIRS || STRIPS == 1) {
#pragma unroll 1
    for (; done < tile.steps; done += WARPGROUPS_K) {
      const int stage = next_stage();
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        Part part;
        start_part(part, stage, strip);
        if (strip == STRIPS - 1) look_ahead();
        wgmma_wait<0>();
        if (strip == STRIPS - 1) cta.release(stage, done, tile, role);
        part.add_to<IN_FIRST_BAND>(sums[strip]);
      }
    }
  }
}

INLINE void epilogue(Fp8Cta& cta, const TileCoord& tile, const WarpRole& role, float (&sums)[STRIPS][SUMS],
                     OUT* out, int n) {
  cta.epilogue(tile, out, n, [&] {
#pragma unroll
    for (int at = 0; at < STRIPS * SUMS; at += 2) {
      const int strip = at / SUMS, own = at % SUMS;
      const int token =
          64 * (role.warpgroup_m * STRIPS + strip) + 16 * role.warp + role.lane / 4 + own % 4 * 4;
      const int channel = role.warpgroup_n * WGMMA_N + own / 4 * 8 + role.lane % 4 * 2;
      if (BLOCK_M >= 64 || token < BLOCK_M)
        *reinterpret_cast<float2*>(&cta.sums[role.warpgroup_k][token][channel]) = {sums[strip][own],
                                                                                   sums[strip][own + 1]};
    }
  });
}

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w,
#if PERSISTENT
            const __grid_constant__ TensorMap results,
#endif
            const float* a_scale, i64 a_scale_stride, i64 a_scale_k_stride, const float* w_scale,
            i64 w_scale_stride, i64 w_scale_k_stride, const BIAS* bias, OUT* out, int m, int n, int k,
            int tma_rows) {
  const WarpRole role;
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(w), prefetch_tensor_map(a);
  // A producer warp that copies scales takes issue slots from the consumers. TMA can, if they lie in columns.
  const bool scales_by_tma = GROUPED && BLOCK_M >= 128 && a_scale_stride == 1 &&
                             (a_scale_k_stride | m | tma_rows * MULTICAST_A) % 4 == 0 &&
                             reinterpret_cast<u64>(a_scale) % 16 == 0;
  const bool lanes_copy = GROUPED && !(PERSISTENT && scales_by_tma);
  Fp8Cta& cta = Fp8Cta::start(1 + (lanes_copy ? WARP : GROUPED));

  if (role.is_consumer()) {
    RegisterBudget::for_consumer();
    Fp8Cta::PipelineState state{role.warpgroup_k};
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int turn) {
      float sums[STRIPS][SUMS] = {};
#if PERSISTENT
      const int band = min(tile.channel / BAND + role.warpgroup_n, (n - 1) / BAND);
      lean_mainloop(cta, state, tile, role, sums, w_scale + band * w_scale_stride, w_scale_k_stride);
      store(cta, tile, role, turn, sums, results);
#else
      mainloop(cta, state, tile, role, sums);
      epilogue(cta, tile, role, sums, out, n);
#endif
    });
    if (PERSISTENT) wait_for_tma_stores<0>(), cta.follow();
    return;
  }
  RegisterBudget::for_producer();
  Fp8Cta::PipelineState state;
  if (role.warp == 0 && elect_one()) {
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int) {
      prefetch_first_steps<sizeof(Stage::weights)>(tile, [&](int column) {
        const int row = tile.channel + tile.multicast_b_rank() * (BLOCK_N / MULTICAST_B);
        tma_prefetch(w, column, row, weight_policy(m));
      });
      pdl_wait();
      cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
        const int scale_bytes = scales_by_tma && !PERSISTENT ? max(tile.tokens, 0) * sizeof(float) : 0;
        full.arrive_and_expect(tile.token_bytes() + sizeof(stage.weights) + scale_bytes);
        copy_weights(stage.weights, full, w, step * BLOCK_K, tile, weight_policy(m));
        copy_tokens(stage.tokens, full, a, step * BLOCK_K, tile);
#if GROUPED
        if (scale_bytes)
          bulk_load(stage.token_scales, full, a_scale + step * a_scale_k_stride + tile.token, scale_bytes);
#endif
      });
    });
  } else if (role.warp >= 2) {
    const OuterScale tokens{GROUPED ? nullptr : a_scale, a_scale_stride, false};
    const OuterScale channels{GROUPED ? nullptr : w_scale, w_scale_stride, false};
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int turn) {
      cta.load_outer(tile, turn, tokens, channels, 1.0f, bias, m, n);
    });
  }
#if GROUPED
  else if (role.warp == 1 && lanes_copy) {
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int) {
      const float* band = w_scale + min(tile.channel / BAND + role.lane, (n - 1) / BAND) * w_scale_stride;
      pdl_wait();
      cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
        if (!PERSISTENT && role.lane < 4)
          copy_word(stage.band_scales + role.lane, band + step * w_scale_k_stride);
        const float* scale = a_scale + step * a_scale_k_stride + (tile.token + role.lane) * a_scale_stride;
#pragma unroll
        for (int first = 0; first < BLOCK_M; first += WARP, scale += WARP * a_scale_stride)
          if (!scales_by_tma && first + role.lane < tile.tokens)
            copy_word(stage.token_scales + first + role.lane, scale);
        full.arrive_after_copies();
      });
    });
    wait_for_all_copies();
  } else if (PERSISTENT && role.warp == 1 && elect_one()) {
    // From the first warp, this load slows the largest tile.
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int) {
      const int bytes = max(tile.tokens, 0) * sizeof(float);
      const float* scales = a_scale + tile.token;
      pdl_wait();
      cta.fill(tile, state, [&](Stage& stage, Barrier& full, int) {
        full.arrive_and_expect(bytes);
        if (bytes) bulk_load(stage.token_scales, full, scales, bytes);
        scales += a_scale_k_stride;
      });
    });
  }
#endif
  cta.follow();
}
