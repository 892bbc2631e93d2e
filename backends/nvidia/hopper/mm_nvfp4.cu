// 16-bit activations by prepared NVFP4 weights, which lie on the matrix unit's fixed side of 64.
//
// A warp decodes a band of 16 channels into registers, 64 columns at a time, while the unit multiplies
// the 64 before. The prepared layout, drawn in layouts.py, already gives each lane what it feeds.
#include "block.cuh"

constexpr int FRAGMENT = 64, FRAGMENTS = DEPTH / FRAGMENT, BANDS = CHANNELS / 16, SUMS = TOKENS / 2;
static_assert(WIDTH == TOKENS && DOWN == 1 && 64 * ACROSS == CHANNELS && FRAGMENTS == 2 &&
              WEIGHT_SHARERS == 1);
// A decoded weight is code * scale / FACTOR, which is exact in both 16-bit types.
constexpr float FACTOR = 128.0f;

#if BFLOAT
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

struct alignas(1024) Stage {
  u8 tokens[FRAGMENTS][TOKENS * ROW_BYTES];
  uint4 codes[BANDS][FRAGMENTS][WARP];
  uint2 scales[BANDS][FRAGMENTS][WARP / 4];
};
using Nvfp4Block = Block<Stage, 4>;
constexpr int REGISTERS_FOR_TWO = SUMS + 56;
using Share = Registers<REGISTERS_FOR_TWO>;
// With no registers for two fragments, a warpgroup waits for its products and the others fill the gap.
constexpr int PENDING = REGISTERS_FOR_TWO <= Share::MULTIPLYING ? 1 : 0;

// Two E4M3 scales, each times the power of two that `decode_pair` needs.
INLINE u32 decode_scales(u16 pair) {
  u32 both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(pair));
#if BFLOAT
  both = narrow(widen(float16{u16(both)}), widen(float16{u16(both >> 16)}), (bfloat16*)nullptr);
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(0x7B007B00));  // 2^119
#else
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(both) : "r"(0x58005800));  // 2^7
#endif
  return both;
}

// Nibbles j and j + 4 of a word, times `scale`. A code's bits, set into a 16-bit float, are its value times
// a power of two:
//
//     bfloat16   s 000000ee m000000    value * 2^-126
//     float16    s 000ee m000000000    value * 2^-14
INLINE u32 decode_pair(u32 word, int j, u16 scale) {
  const int shift = j % 2 * 4;
  const u32 nibbles = word >> j / 2 * 8 & 0x000F000F << shift;
#if BFLOAT
  // One multiply makes two copies of the nibble: one for the sign, one for the magnitude.
  u32 both = nibbles * (0x1040 >> shift) & 0x81C081C0;
#else
  u32 both = (nibbles << (12 - shift) | nibbles << (9 - shift)) & 0x8E008E00;
#endif
  asm("{ .reg .b32 s; mov.b32 s, {%1, %1}; mul.rn." TYPE "x2 %0, %0, s; }" : "+r"(both) : "h"(scale));
  return both;
}

// A lane's operands for four products. Each has two pairs from an upper row and two from a lower.
INLINE void decode(uint4 codes, uint2 scales, u32 (&weights)[4][4]) {
  const u32 words[2][2] = {{codes.x, codes.y}, {codes.z, codes.w}}, rows[2] = {scales.x, scales.y};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const u32 both = decode_scales(half_of(rows[row], word));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        weights[2 * word + j / 2][j % 2 * 2 + row] = decode_pair(words[row][word], j, half_of(both, j / 2));
    }
  }
}

INLINE void multiply(float (&sums)[SUMS], u32 (&weights)[4], u32 tokens) {
  // clang-format off
  asm volatile("{" DESCRIPTOR("a", INPUT_4) "wgmma.mma_async.sync.aligned." SHAPE "k16.f32." TYPE "." TYPE " "
               SUM_NAMES ", {" INPUT_0 ", " INPUT_1 ", " INPUT_2 ", " INPUT_3 "}, a, 1, 1, 1, 0; }"
               : SUM_OPERANDS(sums)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens));
  // clang-format on
}

INLINE void sum_up(Nvfp4Block& block, const Place& place, const Seat& seat, float (&sums)[SUMS]) {
  const int band = 4 * seat.across + seat.warp;
  Nvfp4Block::Cursor cursor{seat.slice};
  const u32 first_tokens = describe(block.stages[0].tokens);
  int previous = -1;
  pin(sums);
#pragma unroll 1
  for (int done = seat.slice; done < place.steps; done += SLICES, cursor.advance(SLICES)) {
    Stage& stage = block.stages[cursor.stage];
    block.filled[cursor.stage].wait(cursor.parity);
    uint4 codes = stage.codes[band][0][seat.lane];
    uint2 scales = stage.scales[band][0][seat.lane / 4];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      u32 weights[4][4];
      decode(codes, scales, weights);
      if (fragment + 1 < FRAGMENTS) {
        codes = stage.codes[band][fragment + 1][seat.lane];
        scales = stage.scales[band][fragment + 1][seat.lane / 4];
      }
      const u32 tokens = first_tokens + (cursor.stage * sizeof(Stage) + fragment * TOKENS * ROW_BYTES) / 16;
#pragma unroll
      for (int at = 0; at < 16; ++at) asm volatile("" : "+r"(weights[at / 4][at % 4]));
      begin_products();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) multiply(sums, weights[quarter], tokens + 2 * quarter);
      commit_products();
      wait_for_products<PENDING>();
      if (fragment == 0 && previous >= 0) block.release(previous, done - SLICES, place, seat);
    }
    previous = cursor.stage;
  }
  wait_for_products<0>();
  pin(sums);
}

KERNEL product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap codes,
               const __grid_constant__ TensorMap scales, const float* a_scale, i64 a_scale_stride,
               int a_divides, const float* w_global, i64 w_global_stride, const BIAS* bias, OUT* out, int m,
               int n, int k, int copied) {
  const Place place(m, n, k, copied, 16);
  const Seat seat;
  if (threadIdx.x == MULTIPLYING_THREADS) fetch_map(codes), fetch_map(scales), fetch_map(a);
  Nvfp4Block& block = Nvfp4Block::start(1);

  if (seat.multiplies()) {
    Share::for_multiplying();
    float sums[SUMS] = {};
    sum_up(block, place, seat, sums);
    if (RELEASES) let_next_kernel_launch();
    block.finish(place, out, n, [&] {
#pragma unroll
      for (int at = 0; at < SUMS; ++at) {
        const int token = at / 4 * 8 + seat.lane % 4 * 2 + at % 2;
        const int channel = 64 * seat.across + 16 * seat.warp + seat.lane / 4 + at % 4 / 2 * 8;
        block.sums[seat.slice][token][channel] = sums[at];
      }
    });
    return;
  }
  Share::for_loading();
  if (seat.warp == 0 && seat.lane == 0) {
    // A band has 8 bytes of codes and 1 of scales for each column, and its maps count in those.
    const int band = place.channel / 16;
    wait_for_previous_kernel();
    const u64 policy = weight_policy(m);
    block.fill(place, [&](Stage& stage, Barrier& filled, int step) {
      filled.arrive_and_expect(FRAGMENTS * place.token_bytes() + sizeof(stage.codes) + sizeof(stage.scales));
      copy_box(stage.codes, filled, codes, step * DEPTH, band, policy);
      copy_box(stage.scales, filled, scales, step * DEPTH, band, policy);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
        copy_tokens(stage.tokens[fragment], filled, a, step * DEPTH + fragment * FRAGMENT, place);
    });
  } else if (seat.warp >= 2) {
    block.load_outer(place, {a_scale, a_scale_stride, a_divides != 0}, {w_global, w_global_stride, true},
                     FACTOR, bias, m, n);
  }
  block.follow();
}
