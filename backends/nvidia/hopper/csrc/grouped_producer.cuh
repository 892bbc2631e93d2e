// The three jobs of the grouped GEMM's producer warps.
#pragma once
#include "grouped_pipeline.cuh"
#include "outer_scale.cuh"

INLINE void load_weights(Shared& shared, const Problem& p, const TensorMap& codes, const TensorMap& scales) {
  Schedule<CHANNELS> schedule(p.lines, p.experts + 1, p.n);
  RingState<STAGES> state;
  const u64 policy = BLOCK_M <= 64 ? EVICT_FIRST : EVICT_NORMALLY;
  for (GroupTile tile; schedule.next(tile); __syncwarp()) {
    if (!elect_one()) continue;
    const int first = p.stack_row(tile.expert) + tile.channel, second = first + (PAIRED ? p.n : BLOCK_N / 2);
#pragma unroll 1
    for (int step = 0, steps = p.steps_of(tile); step < steps; ++step, state.advance()) {
      Weights& to = shared.stages[state.stage].weights;
      Barrier& full = shared.full[state.stage];
      shared.empty[state.stage].wait(state.parity ^ 1);
      full.arrive_and_expect(sizeof(Weights));
      to.copy(codes, scales, full, step * BLOCK_K, first, policy);
      to.copy(codes, scales, full, step * BLOCK_K, second, policy, BLOCK_N / 2);
    }
  }
}

INLINE void describe(Description& to, const GroupTile& tile, const Problem& p) {
  const int lane = threadIdx.x % WARP, steps = p.steps_of(tile);
  const OuterScale a{A_GROUPED || !steps ? nullptr : p.a_scale.values, p.a_scale.row_stride, p.a_divides};
  const float* w_scales = p.w_scale.values + tile.expert * p.w_scale.expert_stride;
  const OuterScale w{W_BAND || !steps || !p.w_scale.values ? nullptr : w_scales, p.w_scale.row_stride,
                     W_DIVIDES};
#pragma unroll 2
  for (int at = lane; at < tile.tokens; at += WARP) {
    const u32 row = p.order ? p.order[tile.first_row + at] : tile.first_row + at,
              source = row / p.slots_a_row;
    to.rows[at] = row, to.inputs[at] = p.a + source * p.a_stride, to.token_scales[at] = a.at(source);
#if A_GROUPED
    to.step_scales[at] = p.a_scale.values + source * p.a_scale.row_stride;
#endif
  }
#pragma unroll 2
  for (int at = lane; at < BLOCK_N; at += WARP) {
    const int channel = p.channel_of(tile, at);
    to.channel_scales[at] = w.at(channel) * Weights::FACTOR;
    to.bias[at] = p.bias && steps ? widen(p.bias[p.stack_row(tile.expert) + channel]) : -0.0f;
  }
  if (lane == 0) to.tile = tile, to.steps = steps;
}

INLINE void describe_tiles(Shared& shared, const Problem& p) {
  Schedule<CHANNELS> schedule(p.lines, p.experts + 1, p.n);
  bool goes_on = true;
  for (RingState<DESCRIPTIONS> turn; goes_on; turn.advance()) {
    GroupTile tile;
    goes_on = schedule.next(tile);
    shared.finished[turn.stage].wait(turn.parity ^ 1);
    if (goes_on) {
      describe(shared.descriptions[turn.stage], tile, p);
    } else if (threadIdx.x % WARP == 0) {
      shared.descriptions[turn.stage].tile.tokens = 0;
    }
    shared.described[turn.stage].arrive();
  }
}

// Eight lanes copy a row of a panel. The rows past the tile's tokens keep whatever they held, and spoil only
// sums that nobody stores.
INLINE void gather_tokens(Shared& shared, const Problem& p) {
  constexpr int ROWS_AT_ONCE = GATHERERS / 8, BATCH = WIDTH_STEP / ROWS_AT_ONCE;
  const u32 thread = threadIdx.x % GATHERERS, top = thread / 8;
  RingState<STAGES> state;
  shared.each_description([&](const Description& own) {
    const int tokens = own.tile.tokens;
    u32 byte = thread % 8 * 16;
#pragma unroll 1
    for (int step = 0; step < own.steps; ++step, byte += PANELS * ROW_BYTES, state.advance()) {
      Stage& stage = shared.stages[state.stage];
      u8* to = stage.tokens[0] + swizzled(top, thread % 8);
      shared.empty[state.stage].wait(state.parity ^ 1);
#pragma unroll 1
      for (int first = top; first < tokens; first += WIDTH_STEP, to += WIDTH_STEP * ROW_BYTES) {
        const u8* inputs[BATCH];
#pragma unroll
        for (int at = 0; at < BATCH; ++at) inputs[at] = own.inputs[first + at * ROWS_AT_ONCE] + byte;
#pragma unroll
        for (int at = 0; at < BATCH * PANELS; ++at) {
          const int below = at / PANELS * ROWS_AT_ONCE, panel = at % PANELS;
          copy_chunk(to + (panel * BLOCK_M + below) * ROW_BYTES, inputs[at / PANELS] + panel * ROW_BYTES,
                     byte + panel * ROW_BYTES < p.k * PANELS, first + below < tokens);
        }
      }
#if A_GROUPED
#pragma unroll 1
      for (int at = thread; at < tokens; at += GATHERERS)
        copy_word(stage.token_scales + at, own.step_scales[at] + step * p.a_scale.step_stride);
#endif
      shared.full[state.stage].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}
