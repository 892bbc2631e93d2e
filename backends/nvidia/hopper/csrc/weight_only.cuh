// A dense GEMM of 16-bit activations by the `Weights` of fragments.cuh, or with FP8_INPUT of E4M3 ones.
#pragma once
#include "cta.cuh"
#include "fp8_step.cuh"

constexpr int SUMS = BLOCK_M / 2;
static_assert(WARPGROUPS_M == 1 && 64 * WARPGROUPS_N == BLOCK_N);
static_assert(!FP8_INPUT || WARPGROUPS_K == 1);
static_assert(PERSISTENT ? SPLIT_K * WARPGROUPS_K == 1 : !PAIRED);

// A consumer thread's view of one step's weights after another. This one finds all of them in the stage.
struct StageReader {
  INLINE StageReader(const TileCoord&, const WarpRole&) {}
  template <typename Weights>
  INLINE const Weights& next(const Weights& staged) {
    return staged;
  }
};

template <typename Weights>
struct WeightOnlyGemm {
  struct alignas(1024) Stage {
    u8 tokens[PANELS][BLOCK_M * ROW_BYTES];
    Weights weights;
  };
  using Pipeline = Cta<Stage, 4>;
  using PipelineState = typename Pipeline::PipelineState;
  static constexpr int REGISTERS_FOR_TWO = SUMS + (FP8_INPUT ? WGMMA_N / 2 + 64 : Weights::REGISTERS);
  using RegisterBudget = Registers<CONSUMERS, REGISTERS_FOR_TWO>;
  // With no registers for two fragments, a warpgroup waits for its WGMMAs and the others fill the gap.
  static constexpr int PENDING = REGISTERS_FOR_TWO <= RegisterBudget::CONSUMER ? 1 : 0;

  static INLINE int band_of(const WarpRole& role) { return 4 * role.warpgroup_n + role.warp; }

  template <typename Reader>
  static INLINE void mainloop(Pipeline& cta, PipelineState& state, const TileCoord& tile,
                              const WarpRole& role, float (&sums)[SUMS], Reader reader) {
    const u32 first_tokens = descriptor_address(cta.stages[0].tokens);
    int previous = -1;
    pin(sums);
#pragma unroll 1
    for (int done = role.warpgroup_k; done < tile.steps; done += WARPGROUPS_K, state.advance(WARPGROUPS_K)) {
      const Stage& stage = cta.stages[state.stage];
      const auto& weights = reader.next(stage.weights);
      auto read = [&](int fragment) {
        return weights.template read<PAIRED>(band_of(role), fragment, role.lane);
      };
      auto release_previous = [&] {
        if (previous >= 0) cta.release(previous, done - WARPGROUPS_K, tile, role);
      };
      cta.full[state.stage].wait(state.parity);
      if constexpr (BLOCK_M == 8) {
        release_previous();
        multiply_eight(sums, stage.tokens[0], role.lane, read);
      } else {
        const u32 tokens = first_tokens + state.stage * u32(sizeof(Stage) / 16);
        multiply_fragments<BLOCK_M, PENDING>(sums, tokens, read, release_previous);
      }
      previous = state.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    if (PERSISTENT) cta.release(previous, tile.steps - 1, tile, role);
  }

  static INLINE void fp8_mainloop(Pipeline& cta, PipelineState& state, const TileCoord& tile,
                                  const WarpRole& role, float (&sums)[SUMS], int k,
                                  const Turns<FP8_INPUT>& turns) {
    const u32 first_tokens = descriptor_address(cta.stages[0].tokens);
#pragma unroll 1
    for (int done = 0; done < tile.steps; ++done, state.advance()) {
      cta.full[state.stage].wait(state.parity);
      const Fp8Operands<Weights, PAIRED> codes(cta.stages[state.stage].weights, band_of(role), role.lane,
                                               k - (tile.first_step + done) * BLOCK_K);
      const u32 tokens = first_tokens + state.stage * u32(sizeof(Stage) / 16);
      multiply_fp8_step<BLOCK_M, WGMMA_N>(sums, codes, tokens, turns, {1.0f, 1.0f},
                                          [](float factor, int) { return factor; });
      cta.release(state.stage, done, tile, role);
    }
  }

  // The epilogue of a persistent CTA, whose stages are already filling with the next tile.
  static INLINE void store(Pipeline& cta, const TileCoord& tile, const WarpRole& role, int turn,
                           float (&sums)[SUMS], OUT* out, int n) {
    cta.outer_full.wait(turn % 2);
    const int first = row_of<PAIRED>(band_of(role), 0), second = row_of<PAIRED>(band_of(role), 1);
    const int row = role.lane / 4;
    const float scales[2] = {cta.channel_scales[first + row], cta.channel_scales[second + row]};
    const float offsets[2] = {cta.bias[first + row], cta.bias[second + row]};
    const int channel = tile.channel + first + (PAIRED ? role.lane % 4 * 2 : first_of_four(role.lane));
    const int tokens = channel >= tile.first_own_channel && channel < n ? tile.tokens - row : 0;
    out += i64(tile.token + row) * n + channel;
#pragma unroll
    for (int token = 0; token < BLOCK_M; token += 8, out += 8 * i64(n)) {
      const float2 own = *reinterpret_cast<float2*>(cta.token_scales + token + role.lane % 4 * 2);
      u32 pairs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* x = sums + token / 2 + 2 * half;
        pairs[half] = narrow(x[0] * own.x * scales[half] + offsets[half],
                             x[1] * own.y * scales[half] + offsets[half], out);
      }
      if constexpr (PAIRED) {
        const u32 two = transpose(Activation{}.of_pairs(pairs[0], pairs[1]));
        if (token < tokens) *reinterpret_cast<u32*>(out) = two;
      } else {
        const uint2 four = by_token(pairs[0], pairs[1], role.lane);
        if (token < tokens) *reinterpret_cast<uint2*>(out) = four;
      }
    }
    cta.outer_empty.arrive();
  }

  static INLINE void epilogue(Pipeline& cta, const TileCoord& tile, const WarpRole& role, float (&sums)[SUMS],
                              OUT* out, int n) {
    cta.epilogue(tile, out, n, [&] {
#pragma unroll
      for (int at = 0; at < SUMS; ++at) {
        const int token = at / 4 * 8 + role.lane % 4 * 2 + at % 2;
        cta.sums[role.warpgroup_k][token][BAND_ROWS * band_of(role) + role.lane / 4 + at % 4 / 2 * 8] =
            sums[at];
      }
    });
  }

  // From the producer warp that has nothing else to do.
  template <typename PrefetchWeights>
  static INLINE void prefetch(int m, int n, int k, int tma_rows, PrefetchWeights fetch) {
    if (BLOCK_M <= 64 && warp_index() == CONSUMER_THREADS / WARP + 1 && elect_one()) {
      const TileCoord tile(m, n, k, tma_rows, Weights::GRAIN);
      prefetch_first_steps<sizeof(Weights)>(tile, [&](int column) { fetch(column, tile, weight_policy(m)); });
    }
  }

  template <typename Reader = StageReader, typename CopyWeights, typename... Arguments>
  static INLINE void run(const TensorMap& a, OuterScale a_scale, OuterScale w_scale, const BIAS* bias,
                         OUT* out, int m, int n, int k, int tma_rows, CopyWeights copy,
                         Arguments... for_reader) {
    const WarpRole role;
    Pipeline& cta = Pipeline::start(1);

    if (role.is_consumer()) {
      RegisterBudget::for_consumer();
      PipelineState state{role.warpgroup_k};
      const Turns<FP8_INPUT> turns(role.warpgroup_n, WARPGROUPS_N);
      each_tile(m, n, k, tma_rows, Weights::GRAIN, [&](const TileCoord& tile, int turn) {
        float sums[SUMS] = {};
        if constexpr (FP8_INPUT) {
          fp8_mainloop(cta, state, tile, role, sums, k, turns);
        } else {
          mainloop(cta, state, tile, role, sums, Reader(tile, role, for_reader...));
        }
        if (PDL_TRIGGER && tile.tiles_left == 0) pdl_trigger();
        if constexpr (PERSISTENT) {
          store(cta, tile, role, turn, sums, out, n);
        } else {
          epilogue(cta, tile, role, sums, out, n);
        }
      });
      if (PERSISTENT) cta.follow();
      return;
    }
    RegisterBudget::for_producer();
    if (role.warp == 0 && elect_one()) {
      PipelineState state{0};
      each_tile(m, n, k, tma_rows, Weights::GRAIN, [&](const TileCoord& tile, int) {
        pdl_wait();
        const u64 policy = weight_policy(m);
        cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
          full.arrive_and_expect(PANELS * tile.token_bytes() + sizeof(Weights));
          copy(stage.weights, full, step * BLOCK_K, tile, policy);
#pragma unroll
          for (int panel = 0; panel < PANELS; ++panel)
            copy_tokens(stage.tokens[panel], full, a, step * BLOCK_K + panel * FRAGMENT, tile);
        });
      });
    } else if (role.warp >= 2) {
      each_tile(m, n, k, tma_rows, Weights::GRAIN, [&](const TileCoord& tile, int turn) {
        cta.load_outer(tile, turn, a_scale, w_scale, Weights::FACTOR, bias, m, n);
      });
    }
    cta.follow();
  }
};
