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

// A warp's results in one box, as `store_matrices` takes them.
using Box = u32[BOX_CHANNELS / 16][4];

// The boxes of all strips share their channels' loads. Those would each be waited for, if stores lay between.
INLINE void finish_boxes(Box (&boxes)[STRIPS], const Fp8Cta& cta, const WarpRole& role, int across,
                         const float (&sums)[STRIPS][SUMS], const float (&token_scales)[STRIPS][2]) {
#pragma unroll
  for (int at = 0; at < BOX_CHANNELS / 4; ++at) {
    const int channel = role.warpgroup_n * WGMMA_N + across * BOX_CHANNELS + at / 2 * 8 + role.lane % 4 * 2;
    const float2 scale = *reinterpret_cast<const float2*>(cta.channel_scales + channel);
    const float2 offset = *reinterpret_cast<const float2*>(cta.bias + channel);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const float* x = sums[strip] + across * BOX_CHANNELS / 2 + 2 * at;
      const float own = token_scales[strip][at % 2];
      boxes[strip][at / 4][at % 4] =
          GROUPED ? narrow(x[0] + offset.x, x[1] + offset.y, (OUT*)nullptr)
                  : narrow(x[0] * own * scale.x + offset.x, x[1] * own * scale.y + offset.y, (OUT*)nullptr);
    }
  }
}

// The epilogue of a persistent CTA. Each warp hands TMA its results in boxes of 16 tokens by 64 channels,
// which are still leaving while the next tile starts. A tile that was moved back writes some results that
// its neighbour writes too, with the same bits.
INLINE void store(Fp8Cta& cta, const TileCoord& tile, const WarpRole& role, int turn,
                  const float (&sums)[STRIPS][SUMS], const TensorMap& out) {
  static_assert(!PERSISTENT || (WARPGROUPS_M == 1 && WGMMA_N % BOX_CHANNELS == 0 && STRIPS % BOXES == 0));
  u8* staging = reinterpret_cast<u8*>(&cta) - STAGING_BYTES + warp_index() * BOXES * BOX_BYTES;
  cta.outer_full.wait(turn % 2);
  float token_scales[STRIPS][2];
#pragma unroll
  for (int at = 0; at < 2 * STRIPS; ++at)
    token_scales[at / 2][at % 2] =
        cta.token_scales[at / 2 * 64 + 16 * role.warp + at % 2 * 8 + role.lane / 4];
#pragma unroll
  for (int across = 0; across < WGMMA_N / BOX_CHANNELS; ++across) {
    const int channel = tile.channel + role.warpgroup_n * WGMMA_N + across * BOX_CHANNELS;
    Box boxes[STRIPS];
    finish_boxes(boxes, cta, role, across, sums, token_scales);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      u8* staged = staging + strip % BOXES * BOX_BYTES;
      pin(boxes[strip]);  // so that they are made while the last box leaves
      wait_for_tma_stores<BOXES - 1>();
      __syncwarp();
#pragma unroll
      for (int at = 0; at < BOX_CHANNELS / 16; ++at)
        store_matrices(staged + swizzled(role.lane % 16, 2 * at + role.lane / 16), boxes[strip][at]);
      publish_stores();
      __syncwarp();
      if (elect_one()) tma_store(out, channel, tile.token + 64 * strip + 16 * role.warp, staged);
    }
  }
  cta.outer_empty.arrive();
}
