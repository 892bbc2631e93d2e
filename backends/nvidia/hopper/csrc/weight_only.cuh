// 16-bit activations by weights that are dequantized in registers. They are WGMMA's A operand, of 64 rows.
//
// A warp decodes a band of 16 channels, 64 columns at a time, while WGMMA multiplies the 64 before.
// `Weights` is their part of a stage. Its `read` gives a lane's Fragment, whose `decode` gives the operands
// of four WGMMAs of 16 columns. Lane 4r + c feeds each with these pairs:
//
//                columns 2c, 2c + 1    2c + 8, 2c + 9
//     row r             [0]                 [2]
//     row r + 8         [1]                 [3]
#pragma once
#include "cta.cuh"

constexpr int FRAGMENT = 64, FRAGMENTS = BLOCK_K / FRAGMENT, BAND_ROWS = 16, SUMS = BLOCK_M / 2;
static_assert(WGMMA_N == BLOCK_M && WARPGROUPS_M == 1 && 64 * WARPGROUPS_N == BLOCK_N && FRAGMENTS == 2);
static_assert(!PERSISTENT || SPLIT_K * WARPGROUPS_K == 1);

#if BFLOAT
#define TYPE "bf16"
using Input = bfloat16;
#else
#define TYPE "f16"
using Input = float16;
#endif

// Two Inputs times two others, or times one.
INLINE u32 times_each(u32 both, u32 factors) {
  asm("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(both) : "r"(factors));
  return both;
}
INLINE u32 times(u32 both, u16 factor) {
  asm("{ .reg .b32 s; mov.b32 s, {%1, %1}; mul.rn." TYPE "x2 %0, %0, s; }" : "+r"(both) : "h"(factor));
  return both;
}

INLINE void wgmma(float (&sums)[SUMS], u32 (&weights)[4], u32 tokens) {
  // clang-format off
  asm volatile("{" DESCRIPTOR("a", INPUT_4) "wgmma.mma_async.sync.aligned." SHAPE "k16.f32." TYPE "." TYPE " "
               SUM_NAMES ", {" INPUT_0 ", " INPUT_1 ", " INPUT_2 ", " INPUT_3 "}, a, 1, 1, 1, 0; }"
               : SUM_OPERANDS(sums)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens));
  // clang-format on
}

template <typename Weights>
struct WeightOnlyGemm {
  struct alignas(1024) Stage {
    u8 tokens[FRAGMENTS][BLOCK_M * ROW_BYTES];
    Weights weights;
  };
  using Pipeline = Cta<Stage, 4>;
  using PipelineState = typename Pipeline::PipelineState;
  static constexpr int REGISTERS_FOR_TWO = SUMS + Weights::REGISTERS;
  using RegisterBudget = Registers<REGISTERS_FOR_TWO>;
  // With no registers for two fragments, a warpgroup waits for its WGMMAs and the others fill the gap.
  static constexpr int PENDING = REGISTERS_FOR_TWO <= RegisterBudget::CONSUMER ? 1 : 0;

  static INLINE int band_of(const WarpRole& role) { return 4 * role.warpgroup_n + role.warp; }

  static INLINE void mainloop(Pipeline& cta, PipelineState& state, const TileCoord& tile,
                              const WarpRole& role, float (&sums)[SUMS]) {
    const u32 first_tokens = descriptor_address(cta.stages[0].tokens);
    int previous = -1;
    pin(sums);
#pragma unroll 1
    for (int done = role.warpgroup_k; done < tile.steps; done += WARPGROUPS_K, state.advance(WARPGROUPS_K)) {
      const Weights& weights = cta.stages[state.stage].weights;
      cta.full[state.stage].wait(state.parity);
      const int step = tile.first_step + done;
      auto codes = weights.read(step, band_of(role), 0, role.lane);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        u32 operands[4][4];
        codes.decode(operands);
        if (fragment + 1 < FRAGMENTS) codes = weights.read(step, band_of(role), fragment + 1, role.lane);
        const u32 tokens = first_tokens + (state.stage * sizeof(Stage) + fragment * BLOCK_M * ROW_BYTES) / 16;
#pragma unroll
        for (int at = 0; at < 16; ++at) asm volatile("" : "+r"(operands[at / 4][at % 4]));
        wgmma_fence();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) wgmma(sums, operands[quarter], tokens + 2 * quarter);
        wgmma_commit();
        wgmma_wait<PENDING>();
        if (fragment == 0 && previous >= 0) cta.release(previous, done - WARPGROUPS_K, tile, role);
      }
      previous = state.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    if (PERSISTENT) cta.release(previous, tile.steps - 1, tile, role);
  }

  // The epilogue of a persistent CTA, whose stages are already filling with the next tile. A lane has two
  // tokens of two channels, and trades them for four channels of one token.
  static INLINE void store(Pipeline& cta, const TileCoord& tile, const WarpRole& role, int turn,
                           float (&sums)[SUMS], OUT* out, int n) {
    cta.outer_full.wait(turn % 2);
    const int first = BAND_ROWS * band_of(role), row = role.lane / 4, odd = role.lane % 2;
    const float scales[2] = {cta.channel_scales[first + row], cta.channel_scales[first + row + 8]};
    const float offsets[2] = {cta.bias[first + row], cta.bias[first + row + 8]};
    const int channel = tile.channel + first + 8 * odd + role.lane % 4 / 2 * 4;
    const int tokens = channel >= tile.first_own_channel && channel < n ? tile.tokens - row : 0;
    out += i64(tile.token + row) * n + channel;
#pragma unroll
    for (int token = 0; token < BLOCK_M; token += 8, out += 8 * i64(n)) {
      const float2 own = *reinterpret_cast<float2*>(cta.token_scales + token + role.lane % 4 * 2);
      u32 pairs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* x = sums + token / 2 + 2 * half;
        pairs[half] = transpose(narrow(x[0] * own.x * scales[half] + offsets[half],
                                       x[1] * own.y * scales[half] + offsets[half], out));
      }
      const u32 traded = __shfl_xor_sync(~0u, odd ? pairs[0] : pairs[1], 1);
      if (token < tokens) *reinterpret_cast<uint2*>(out) = {odd ? traded : pairs[0], odd ? pairs[1] : traded};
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

  template <typename Work>
  static INLINE void each_tile(int m, int n, int k, int tma_rows, Work work) {
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const TileCoord tile(m, n, k, tma_rows, Weights::GRAIN, turn);
      work(tile, turn);
      if (tile.tiles_left == 0) break;
    }
  }

  template <typename CopyWeights>
  static INLINE void run(const TensorMap& a, OuterScale a_scale, OuterScale w_scale, const BIAS* bias,
                         OUT* out, int m, int n, int k, int tma_rows, CopyWeights copy) {
    const WarpRole role;
    Pipeline& cta = Pipeline::start(1);

    if (role.is_consumer()) {
      RegisterBudget::for_consumer();
      PipelineState state{role.warpgroup_k};
      each_tile(m, n, k, tma_rows, [&](const TileCoord& tile, int turn) {
        float sums[SUMS] = {};
        mainloop(cta, state, tile, role, sums);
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
    if (role.warp == 0 && role.lane == 0) {
      PipelineState state{0};
      each_tile(m, n, k, tma_rows, [&](const TileCoord& tile, int) {
        pdl_wait();
        const u64 policy = weight_policy(m);
        cta.fill(tile, state, [&](Stage& stage, Barrier& full, int step) {
          full.arrive_and_expect(FRAGMENTS * tile.token_bytes() + sizeof(Weights));
          copy(stage.weights, full, step * BLOCK_K, tile, policy);
#pragma unroll
          for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
            copy_tokens(stage.tokens[fragment], full, a, step * BLOCK_K + fragment * FRAGMENT, tile);
        });
      });
    } else if (role.warp >= 2) {
      each_tile(m, n, k, tma_rows, [&](const TileCoord& tile, int turn) {
        if (turn > 0) cta.outer_empty.wait((turn - 1) % 2);
        cta.load_outer(tile, a_scale, w_scale, Weights::FACTOR, bias, m, n);
      });
    }
    cta.follow();
  }
};
