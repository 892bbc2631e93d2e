// The grouped GEMM's mainloops, one for each kind of input, and its epilogue.
#pragma once
#include "grouped_pipeline.cuh"

// Rows of no expert get zeros, and those under bad offsets NaN.
INLINE void fill(const GroupTile& tile, const u32* rows, int n, OUT* out) {
  const float value = tile.expert == SPOILT ? __int_as_float(0x7FC00000) : 0.0f;
  const int channel = tile.first_own_channel + threadIdx.x % (CHANNELS / 2) * 2;
  if (channel >= n) return;
#pragma unroll 1
  for (int at = threadIdx.x / (CHANNELS / 2); at < tile.tokens; at += CONSUMER_WARPS * WARP / (CHANNELS / 2))
    *reinterpret_cast<u32*>(out + u64(rows[at]) * n + channel) = narrow(value, value, out);
}

struct Consumer {
  Shared& shared;
  const Problem& p;
  const u32 band, lane;
  const Turns<FP8_INPUT && HAS_BLOCK_SCALES && !SCALES_SUMS> turns{int(band / 4), WARPGROUPS};
  RingState<STAGES> state;

  INLINE u32 tokens_address() const {
    return descriptor_address(shared.stages[0].tokens) + state.stage * (sizeof(Stage) / 16);
  }

  template <int WIDTH>
  INLINE void multiply_16_bit(float (&sums)[WIDTH / 2], const Description& own) {
    // The compiler cannot keep WGMMAs of more than two widths running. Other warpgroups then fill the gaps.
    constexpr int PENDING = BLOCK_M <= 2 * WIDTH_STEP ? 1 : 0;
    int previous = -1, left = p.k;
    pin(sums);
#pragma unroll 1
    do {
      const Weights& weights = shared.stages[state.stage].weights;
      shared.full[state.stage].wait(state.parity);
      multiply_fragments<WIDTH, PENDING>(
          sums, tokens_address(), [&](int fragment) { return weights.read<PAIRED>(band, fragment, lane); },
          [&] {
            if (previous >= 0) shared.release(previous);
          });
      previous = state.stage;
      state.advance();
    } while ((left -= BLOCK_K) > 0);
    wgmma_wait<0>();
    pin(sums);
    shared.release(previous);
  }

  INLINE void multiply_by_warps(float (&sums)[4]) {
    int previous = -1, left = p.k;
#pragma unroll 1
    do {
      const Stage& stage = shared.stages[state.stage];
      shared.full[state.stage].wait(state.parity);
      if (previous >= 0) shared.release(previous);
      multiply_eight(sums, stage.tokens[0], lane,
                     [&](int fragment) { return stage.weights.read<PAIRED>(band, fragment, lane); });
      previous = state.stage;
      state.advance();
    } while ((left -= BLOCK_K) > 0);
    shared.release(previous);
  }

  template <int WIDTH, typename Codes = Weights>
  INLINE void multiply_fp8(float (&sums)[WIDTH / 2], const Description& own) {
    const float* w_scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      w_scales[row] = p.w_scale.values + own.tile.expert * p.w_scale.expert_stride +
                      p.channel_of(own.tile, row_of<PAIRED>(band, row) + lane / 4) / larger(W_BAND, 1) *
                          p.w_scale.row_stride;
#pragma unroll 1
    for (int left = p.k; left > 0; left -= BLOCK_K, state.advance()) {
      float factors[2] = {W_BAND ? *w_scales[0] : 1.0f, W_BAND ? *w_scales[1] : 1.0f};
      w_scales[0] += p.w_scale.step_stride, w_scales[1] += p.w_scale.step_stride;
      const Stage& stage = shared.stages[state.stage];
      shared.full[state.stage].wait(state.parity);
      const Fp8Operands<Codes, PAIRED> codes(stage.weights, band, lane, left);
      const auto scaled = [&](float factor, int at) {
#if A_GROUPED
        const float2 pair = reinterpret_cast<const float2*>(stage.token_scales)[at / 4 * 4 + lane % 4];
        factor *= at % 2 ? pair.y : pair.x;
#endif
        return factor;
      };
      multiply_fp8_step<WIDTH, WIDTH>(sums, codes, tokens_address(), turns, factors, scaled);
      shared.release(state.stage);
    }
  }

  // For a few tokens it is cheaper to scale each block's sums than its MXFP4 weights. A code's bits, set into
  // E4M3 as s 00ee m00, are its value * 2^-6.
  template <int WIDTH, typename Codes>
  INLINE void multiply_by_blocks(float (&sums)[WIDTH / 2], const Codes&) {
    constexpr int BLOCKS = WIDTH <= 16 ? 4 : 2;
#pragma unroll 1
    for (int left = p.k; left > 0; left -= BLOCK_K, state.advance()) {
      const Codes& weights = shared.stages[state.stage].weights;
      shared.full[state.stage].wait(state.parity);
#pragma unroll
      for (int first = 0; first < 4; first += BLOCKS) {
        u32 operands[BLOCKS][4], scales[BLOCKS / 2][2];
        float parts[BLOCKS][WIDTH / 2];
#pragma unroll
        for (int fragment = 0; fragment < BLOCKS / 2; ++fragment) {
          const auto own = weights.template read<PAIRED>(band, first / 2 + fragment, lane);
          const u32 words[4] = {own.codes.x, own.codes.y, own.codes.z, own.codes.w};
#pragma unroll
          for (int at = 0; at < 4; ++at) {
            u32(&operand)[4] = operands[2 * fragment + at % 2];
            operand[at / 2] = words[at] << 2 & 0x1C1C1C1C | words[at] << 4 & 0x80808080;
            operand[2 + at / 2] = words[at] >> 2 & 0x1C1C1C1C | words[at] & 0x80808080;
          }
#pragma unroll
          for (int row = 0; row < 2; ++row) scales[fragment][row] = decode_e8m0(own.scales.of_row(row));
        }
        pin(operands);
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) pin(parts[block]);
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          Wgmma<WIDTH>::e4m3(parts[block], operands[block], tokens_address() + 2 * (first + block), false);
        wgmma_commit();
        wgmma_wait<0>();
        if (first + BLOCKS == 4) shared.release(state.stage);
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
          pin(parts[block]);
#pragma unroll
          for (int at = 0; at < WIDTH / 2; ++at)
            sums[at] += parts[block][at] * widen(bfloat16{half_of(scales[block / 2][at / 2 % 2], block % 2)});
        }
      }
    }
#pragma unroll
    for (int at = 0; at < WIDTH / 2; ++at) sums[at] *= 64.0f;
  }

  // Scale, add the bias and round. An activation starts from those rounded values, and is rounded again.
  template <int WIDTH>
  INLINE void store(float (&sums)[WIDTH / 2], const Description& own, int tokens, Activation activation,
                    OUT* out) {
    const u32 rows[2] = {row_of<PAIRED>(band, 0) + lane / 4, row_of<PAIRED>(band, 1) + lane / 4};
    const float scales[2] = {own.channel_scales[rows[0]], own.channel_scales[rows[1]]};
    const float offsets[2] = {own.bias[rows[0]], own.bias[rows[1]]};
    const int channel =
        own.tile.channel + row_of<PAIRED>(band, 0) + (PAIRED ? lane % 4 * 2 : first_of_four(lane));
    const int stored = channel >= own.tile.first_own_channel && channel < p.n ? tokens - lane / 4 : 0;
#pragma unroll
    for (int token = 0; token < WIDTH; token += 8) {
      const float2 factors = *reinterpret_cast<const float2*>(own.token_scales + token + lane % 4 * 2);
      OUT* to = out + u64(own.rows[token + lane / 4]) * u32(p.n) + channel;
      u32 pairs[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* x = sums + token / 2 + 2 * row;
        pairs[row] = narrow(x[0] * factors.x * scales[row] + offsets[row],
                            x[1] * factors.y * scales[row] + offsets[row], out);
        if (Activation::NAME == Activation::relu2) pairs[row] = activation.of_pairs(pairs[row]);
      }
      if constexpr (PAIRED) {
        const u32 two = transpose(activation.of_pairs(pairs[0], pairs[1]));
        if (token < stored) *reinterpret_cast<u32*>(to) = two;
      } else {
        const uint2 four = by_token(pairs[0], pairs[1], lane);
        if (token < stored) *reinterpret_cast<uint2*>(to) = four;
      }
    }
  }

  // With the narrowest WGMMAs that hold the tile's tokens.
  template <int WIDTH = BLOCK_M>
  INLINE void compute(const Description& own, int tokens, Activation activation, OUT* out) {
    if constexpr (WIDTH > WIDTH_STEP) {
      if (tokens <= WIDTH - WIDTH_STEP) return compute<WIDTH - WIDTH_STEP>(own, tokens, activation, out);
    }
    float sums[WIDTH / 2] = {};
    if constexpr (SCALES_SUMS) {
      multiply_by_blocks<WIDTH>(sums, shared.stages[0].weights);
    } else if constexpr (FP8_INPUT) {
      multiply_fp8<WIDTH>(sums, own);
    } else if constexpr (WIDTH == 8 && HAS_BLOCK_SCALES) {
      multiply_by_warps(sums);
    } else {
      multiply_16_bit<WIDTH>(sums, own);
    }
    store<WIDTH>(sums, own, tokens, activation, out);
  }
};
