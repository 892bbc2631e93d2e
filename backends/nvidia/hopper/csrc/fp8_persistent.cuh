// The mainloop and the epilogue of the largest FP8 tiles.
#pragma once
#include "fp8_parts.cuh"

// For a persistent CTA, whose two strips have one band of scales. While one warpgroup adds up a part, the
// tensor cores have only the other's to work on. So all else is done while a warpgroup's own WGMMAs run.
INLINE void lean_mainloop(Fp8Cta& cta, Fp8Cta::PipelineState& state, const TileCoord& tile,
                          const WarpRole& role, float (&sums)[STRIPS][SUMS], const float* band,
                          i64 band_stride) {
  static_assert(!PERSISTENT || (STRIPS == 2 && WGMMA_N == BAND && Fp8Cta::STAGES > 2));
  const u32 top = role.warpgroup_m * STRIPS * 64, row = top + 16 * role.warp + role.lane / 4;
  const u32 tokens = descriptor_address(cta.stages[0].tokens + top * ROW_BYTES);
  const u32 weights = descriptor_address(cta.stages[0].weights + role.warpgroup_n * WGMMA_N * ROW_BYTES);
  Part part;
  auto start = [&](int stage, int strip) {
    const u32 offset = stage * (sizeof(Stage) / 16);
    part.start(tokens + offset + strip * (64 * ROW_BYTES / 16), weights + offset);
    part.load_row_scales(cta.stages[stage], row + 64 * strip);
  };
  auto finish = [&](int strip) {
    wgmma_wait<0>();
    part.add_to<WGMMA_N>(sums[strip % STRIPS]);
  };

  cta.full[state.stage].wait(state.parity);
  if (GROUPED) part.bands[0] = *band;
  start(state.stage, 0);
#pragma unroll 1
  for (int done = 0; done < tile.steps - 1; ++done) {
    const int stage = state.stage;
    const float next_band = GROUPED ? *(band += band_stride) : 1.0f;
    finish(0);
    start(stage, 1);
    state.advance();
    cta.full[state.stage].wait(state.parity);
    finish(1);
    start(state.stage, 0);
    part.bands[0] = next_band;
    cta.release(stage, done, tile, role);
  }
  finish(0);
  start(state.stage, 1);
  finish(1);
  cta.release(state.stage, tile.steps - 1, tile, role);
  state.advance();
}

// The epilogue of a persistent CTA. Each warp hands TMA its results in boxes of 16 tokens by 64 channels,
// which are still leaving while the next tile starts. A tile that was moved back writes some results that
// its neighbour writes too, with the same bits.
INLINE void store(Fp8Cta& cta, const TileCoord& tile, const WarpRole& role, int turn,
                  float (&sums)[STRIPS][SUMS], const TensorMap& out) {
  constexpr int ACROSS = WGMMA_N / BOX_CHANNELS;
  static_assert(!PERSISTENT || (WGMMA_N % BOX_CHANNELS == 0 && STRIPS * ACROSS % BOXES == 0));
  u8* boxes = reinterpret_cast<u8*>(&cta) - STAGING_BYTES + threadIdx.x / WARP * BOXES * BOX_BYTES;
  cta.outer_full.wait(turn % 2);
#pragma unroll
  for (int box = 0; box < STRIPS * ACROSS; ++box) {
    const int top = 64 * (role.warpgroup_m * STRIPS + box / ACROSS) + 16 * role.warp;
    const int left = role.warpgroup_n * WGMMA_N + box % ACROSS * BOX_CHANNELS;
    const float own[2] = {cta.token_scales[top + role.lane / 4], cta.token_scales[top + role.lane / 4 + 8]};
    u8* staged = boxes + box % BOXES * BOX_BYTES;
    if (role.lane == 0) wait_for_tma_stores<BOXES - 1>();
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < BOX_CHANNELS / 8; chunk += 2) {
      u32 pairs[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int channel = left + 8 * (chunk + at / 2) + role.lane % 4 * 2;
        const float2 scale = *reinterpret_cast<float2*>(cta.channel_scales + channel);
        const float2 offset = *reinterpret_cast<float2*>(cta.bias + channel);
        const float* x = sums[box / ACROSS] + box % ACROSS * BOX_CHANNELS / 2 + 4 * chunk + 2 * at;
        pairs[at] = GROUPED ? narrow(x[0] + offset.x, x[1] + offset.y, (OUT*)nullptr)
                            : narrow(x[0] * own[at % 2] * scale.x + offset.x,
                                     x[1] * own[at % 2] * scale.y + offset.y, (OUT*)nullptr);
      }
      store_matrices(staged + swizzled(role.lane % 16, chunk + role.lane / 16), pairs);
    }
    publish_stores();
    __syncwarp();
    if (role.lane == 0) tma_store(out, tile.channel + left, tile.token + top, staged);
  }
  cta.outer_empty.arrive();
}
