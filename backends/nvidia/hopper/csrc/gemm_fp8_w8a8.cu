// FP8 activations by FP8 weights, both row by row. The tokens are WGMMA's A operand, of 64 rows.
//
// With GROUPED, a has a scale for each 128 of a row and w one for each 128 by 128. Otherwise each has one
// for a row, or one for all.
#include "cta.cuh"

constexpr int BAND = 128, WGMMA_N = BLOCK_N / WARPGROUPS_N;
// A warpgroup has STRIPS strips of 64 tokens by WGMMA_N channels. Fewer tokens than 64 are followed by
// weights, whose products go to rows that nobody reads.
constexpr int STRIPS = (BLOCK_M - 1) / (64 * WARPGROUPS_M) + 1, SUMS = WGMMA_N / 2;
// A tile starts at a multiple of this. Results are stored in fours.
constexpr int GRAIN = GROUPED ? WGMMA_N & -WGMMA_N : 4;
static_assert(BLOCK_K == ROW_BYTES && WGMMA_N <= BAND && BLOCK_M + BLOCK_N >= 64);
// Each warp of a persistent CTA has room for BOXES boxes of results.
#ifndef LEAN
#define LEAN 1
#endif
#ifndef LANES
#define LANES (GROUPED ? WARP : 1)
#endif
#ifndef BOXES
#define BOXES (GROUPED && STRIPS == 2 ? 1 : 2)
#endif
constexpr int BOX_CHANNELS = ROW_BYTES / sizeof(OUT), BOX_BYTES = 16 * ROW_BYTES;
constexpr int STAGING_BYTES = PERSISTENT ? 4 * CONSUMERS * BOXES * BOX_BYTES : 0;

struct alignas(1024) Stage {
  u8 tokens[BLOCK_M * ROW_BYTES], weights[BLOCK_N * ROW_BYTES];
#if GROUPED
  float token_scales[BLOCK_M], band_scales[4];
#endif
};
// Each lane answers for the scales that it read itself, which lets compute-sanitizer follow them.
using Fp8Cta = Cta<Stage, 8, LANES, STAGING_BYTES>;
// Two groups of WGMMAs in flight hide the wait for each, but take the registers of a second partial sum.
constexpr bool IN_PAIRS = (STRIPS + 2) * SUMS <= 192;
using RegisterBudget = Registers<CONSUMERS, (STRIPS + 1 + IN_PAIRS) * SUMS + 40>;

// One strip over one step. The tensor core keeps about 14 bits of a sum, so these are added in float32.
struct Part {
  float sums[SUMS], rows[2], bands[2];

  INLINE void start(u32 tokens, u32 weights) {
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      Wgmma<WGMMA_N>::e4m3(sums, tokens + 2 * quarter, weights + 2 * quarter, quarter > 0);
    wgmma_commit();
  }

  INLINE void load_scales(const Stage& stage, u32 row, u32 band) {
#if GROUPED
    __syncwarp();  // keeps the compiler from putting these loads between the WGMMAs of a group
    rows[0] = stage.token_scales[row % BLOCK_M], rows[1] = stage.token_scales[(row + 8) % BLOCK_M];
    bands[0] = stage.band_scales[band], bands[1] = stage.band_scales[band + 1];
#endif
  }

  template <int IN_FIRST_BAND>
  INLINE void add_to(float (&total)[SUMS]) {
    pin(sums);
#pragma unroll
    for (int at = 0; at < SUMS; ++at)
      total[at] += GROUPED ? sums[at] * (bands[at / 4 * 8 >= IN_FIRST_BAND] * rows[at / 2 % 2]) : sums[at];
    pin(total);
  }
};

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

// For a persistent CTA, whose two strips have one band of scales. While one warpgroup adds up a part, the
// tensor cores have only the other's to work on. So all else is done while a warpgroup's own WGMMAs run.
INLINE void lean_mainloop(Fp8Cta& cta, Fp8Cta::PipelineState& state, const TileCoord& tile, const WarpRole& role,
                          float (&sums)[STRIPS][SUMS]) {
  static_assert(!PERSISTENT || (STRIPS == 2 && WGMMA_N == BAND && Fp8Cta::STAGES > 2));
  const u32 top = role.warpgroup_m * STRIPS * 64, row = top + 16 * role.warp + role.lane / 4;
  const u32 tokens = descriptor_address(cta.stages[0].tokens + top * ROW_BYTES);
  const u32 weights = descriptor_address(cta.stages[0].weights + role.warpgroup_n * WGMMA_N * ROW_BYTES);
  Part part;
  auto start = [&](int stage, int strip) {
    const u32 offset = stage * (sizeof(Stage) / 16);
    part.start(tokens + offset + strip * (64 * ROW_BYTES / 16), weights + offset);
    part.load_scales(cta.stages[stage], row + 64 * strip, role.warpgroup_n);
  };
  auto finish = [&](int strip) {
    wgmma_wait<0>();
    part.add_to<WGMMA_N>(sums[strip % STRIPS]);
  };

  cta.full[state.stage].wait(state.parity);
#if LEAN == 1
  start(state.stage, 0);
#pragma unroll 1
  for (int done = 0; done < tile.steps - 1; ++done) {
    const int stage = state.stage;
    finish(0);
    start(stage, 1);
    state.advance();
    cta.full[state.stage].wait(state.parity);
    finish(1);
    start(state.stage, 0);
    cta.release(stage, done, tile, role);
  }
  finish(0);
  start(state.stage, 1);
  finish(1);
  cta.release(state.stage, tile.steps - 1, tile, role);
  state.advance();
#else
  int previous = 0;
  constexpr int UNROLLED = larger(LEAN, 1);
#pragma unroll UNROLLED
  for (int done = 0; done < tile.steps; ++done) {
    start(state.stage, 0);
    if (done) cta.release(previous, done - 1, tile, role);
    finish(0);
    start(previous = state.stage, 1);
    state.advance();
    if (done + 1 < tile.steps) cta.full[state.stage].wait(state.parity);
    finish(1);
  }
  cta.release(previous, tile.steps - 1, tile, role);
#endif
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

INLINE void epilogue(Fp8Cta& cta, const TileCoord& tile, const WarpRole& role, float (&sums)[STRIPS][SUMS],
                     OUT* out, int n) {
  cta.epilogue(tile, out, n, [&] {
#pragma unroll
    for (int at = 0; at < STRIPS * SUMS; at += 2) {
      const int strip = at / SUMS, own = at % SUMS;
      const int token = 64 * (role.warpgroup_m * STRIPS + strip) + 16 * role.warp + role.lane / 4 + own % 4 * 4;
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
  Fp8Cta& cta = Fp8Cta::start(GROUPED ? 1 + WARP : 1);

  if (role.is_consumer()) {
    RegisterBudget::for_consumer();
    Fp8Cta::PipelineState state{role.warpgroup_k};
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int turn) {
      float sums[STRIPS][SUMS] = {};
#if PERSISTENT
      if (LEAN) lean_mainloop(cta, state, tile, role, sums); else mainloop(cta, state, tile, role, sums);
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
  if (role.warp == 0 && role.lane == 0) {
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int) {
      pdl_wait();
      cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
        full.arrive_and_expect(tile.token_bytes() + sizeof(stage.weights));
        copy_weights(stage.weights, full, w, step * BLOCK_K, tile, weight_policy(m));
        copy_tokens(stage.tokens, full, a, step * BLOCK_K, tile);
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
  else if (role.warp == 1) {
    each_tile(m, n, k, tma_rows, GRAIN, [&](const TileCoord& tile, int) {
      const float* band = w_scale + min(tile.channel / BAND + role.lane, (n - 1) / BAND) * w_scale_stride;
      pdl_wait();
      cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
        if (role.lane < 4) copy_word(stage.band_scales + role.lane, band + step * w_scale_k_stride);
        const float* scale = a_scale + step * a_scale_k_stride + (tile.token + role.lane) * a_scale_stride;
#pragma unroll
        for (int first = 0; first < BLOCK_M; first += WARP, scale += WARP * a_scale_stride)
          if (first + role.lane < tile.tokens) copy_word(stage.token_scales + first + role.lane, scale);
        full.arrive_after_copies();
      });
    });
    wait_for_all_copies();
  }
#endif
  cta.follow();
}
