// 16-bit activations by weights that are decoded in registers, on the matrix unit's fixed side of 64.
//
// A warp decodes a band of 16 channels, 64 columns at a time, while the unit multiplies the 64 before.
// `Weights` is their part of a stage. Its `read` gives a lane's Fragment, whose `decode` gives the operands
// of four products of 16 columns. Lane 4r + c feeds each with these pairs:
//
//                columns 2c, 2c + 1    2c + 8, 2c + 9
//     row r             [0]                 [2]
//     row r + 8         [1]                 [3]
#pragma once
#include "block.cuh"

constexpr int FRAGMENT = 64, FRAGMENTS = DEPTH / FRAGMENT, BAND_ROWS = 16, SUMS = TOKENS / 2;
static_assert(WIDTH == TOKENS && DOWN == 1 && 64 * ACROSS == CHANNELS && FRAGMENTS == 2);
static_assert(!PERSISTS || SPLITS * SLICES == 1);

#if BFLOAT
#define TYPE "bf16"
using Input = bfloat16;
#else
#define TYPE "f16"
using Input = float16;
#endif

INLINE void multiply(float (&sums)[SUMS], u32 (&weights)[4], u32 tokens) {
  // clang-format off
  asm volatile("{" DESCRIPTOR("a", INPUT_4) "wgmma.mma_async.sync.aligned." SHAPE "k16.f32." TYPE "." TYPE " "
               SUM_NAMES ", {" INPUT_0 ", " INPUT_1 ", " INPUT_2 ", " INPUT_3 "}, a, 1, 1, 1, 0; }"
               : SUM_OPERANDS(sums)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens));
  // clang-format on
}

template <typename Weights>
struct Decoded {
  struct alignas(1024) Stage {
    u8 tokens[FRAGMENTS][TOKENS * ROW_BYTES];
    Weights weights;
  };
  using Ring = Block<Stage, 4>;
  using Cursor = typename Ring::Cursor;
  static constexpr int REGISTERS_FOR_TWO = SUMS + Weights::REGISTERS;
  using Share = Registers<REGISTERS_FOR_TWO>;
  // With no registers for two fragments, a warpgroup waits for its products and the others fill the gap.
  static constexpr int PENDING = REGISTERS_FOR_TWO <= Share::MULTIPLYING ? 1 : 0;

  static INLINE int band_of(const Seat& seat) { return 4 * seat.across + seat.warp; }

  static INLINE void sum_up(Ring& block, Cursor& cursor, const Place& place, const Seat& seat,
                            float (&sums)[SUMS]) {
    const u32 first_tokens = describe(block.stages[0].tokens);
    int previous = -1;
    pin(sums);
#pragma unroll 1
    for (int done = seat.slice; done < place.steps; done += SLICES, cursor.advance(SLICES)) {
      const Weights& weights = block.stages[cursor.stage].weights;
      block.filled[cursor.stage].wait(cursor.parity);
      auto codes = weights.read(band_of(seat), 0, seat.lane);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        u32 operands[4][4];
        codes.decode(operands);
        if (fragment + 1 < FRAGMENTS) codes = weights.read(band_of(seat), fragment + 1, seat.lane);
        const u32 tokens = first_tokens + (cursor.stage * sizeof(Stage) + fragment * TOKENS * ROW_BYTES) / 16;
#pragma unroll
        for (int at = 0; at < 16; ++at) asm volatile("" : "+r"(operands[at / 4][at % 4]));
        begin_products();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) multiply(sums, operands[quarter], tokens + 2 * quarter);
        commit_products();
        wait_for_products<PENDING>();
        if (fragment == 0 && previous >= 0) block.release(previous, done - SLICES, place, seat);
      }
      previous = cursor.stage;
    }
    wait_for_products<0>();
    pin(sums);
    if (PERSISTS) block.release(previous, place.steps - 1, place, seat);
  }

  // The way out of a block that persists, whose stages are already filling with the next tile. A lane has two
  // tokens of two channels, and trades them for four channels of one token.
  static INLINE void store(Ring& block, const Place& place, const Seat& seat, int turn, float (&sums)[SUMS],
                           OUT* out, int n) {
    block.outer_filled.wait(turn % 2);
    const int first = BAND_ROWS * band_of(seat), row = seat.lane / 4, odd = seat.lane % 2;
    const float scales[2] = {block.channel_scales[first + row], block.channel_scales[first + row + 8]};
    const float offsets[2] = {block.bias[first + row], block.bias[first + row + 8]};
    const int channel = place.channel + first + 8 * odd + seat.lane % 4 / 2 * 4;
    const int tokens = channel >= place.first_own_channel && channel < n ? place.tokens - row : 0;
    out += i64(place.token + row) * n + channel;
#pragma unroll
    for (int token = 0; token < TOKENS; token += 8, out += 8 * i64(n)) {
      const float2 own = *reinterpret_cast<float2*>(block.token_scales + token + seat.lane % 4 * 2);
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
    block.outer_emptied.arrive();
  }

  static INLINE void finish(Ring& block, const Place& place, const Seat& seat, float (&sums)[SUMS], OUT* out,
                            int n) {
    block.finish(place, out, n, [&] {
#pragma unroll
      for (int at = 0; at < SUMS; ++at) {
        const int token = at / 4 * 8 + seat.lane % 4 * 2 + at % 2;
        block.sums[seat.slice][token][BAND_ROWS * band_of(seat) + seat.lane / 4 + at % 4 / 2 * 8] = sums[at];
      }
    });
  }

  template <typename Work>
  static INLINE void each_tile(int m, int n, int k, int copied, Work work) {
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const Place place(m, n, k, copied, Weights::GRAIN, turn);
      work(place, turn);
      if (place.later_turns == 0) break;
    }
  }

  template <typename CopyWeights>
  static INLINE void run(const TensorMap& a, OuterScale a_scale, OuterScale w_scale, const BIAS* bias,
                         OUT* out, int m, int n, int k, int copied, CopyWeights copy) {
    const Seat seat;
    Ring& block = Ring::start(1);

    if (seat.multiplies()) {
      Share::for_multiplying();
      Cursor cursor{seat.slice};
      each_tile(m, n, k, copied, [&](const Place& place, int turn) {
        float sums[SUMS] = {};
        sum_up(block, cursor, place, seat, sums);
        if (RELEASES && place.later_turns == 0) let_next_kernel_launch();
        if constexpr (PERSISTS) {
          store(block, place, seat, turn, sums, out, n);
        } else {
          finish(block, place, seat, sums, out, n);
        }
      });
      if (PERSISTS) block.follow();
      return;
    }
    Share::for_loading();
    if (seat.warp == 0 && seat.lane == 0) {
      Cursor cursor{0};
      each_tile(m, n, k, copied, [&](const Place& place, int) {
        wait_for_previous_kernel();
        const u64 policy = weight_policy(m);
        block.fill(place, cursor, [&](Stage& stage, Barrier& filled, int step) {
          filled.arrive_and_expect(FRAGMENTS * place.token_bytes() + sizeof(Weights));
          copy(stage.weights, filled, step * DEPTH, place, policy);
#pragma unroll
          for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
            copy_tokens(stage.tokens[fragment], filled, a, step * DEPTH + fragment * FRAGMENT, place);
        });
      });
    } else if (seat.warp >= 2) {
      each_tile(m, n, k, copied, [&](const Place& place, int turn) {
        if (turn > 0) block.outer_emptied.wait((turn - 1) % 2);
        block.load_outer(place, a_scale, w_scale, Weights::FACTOR, bias, m, n);
      });
    }
    block.follow();
  }
};
