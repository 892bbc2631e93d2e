// FP8 activations by FP8 weights, both row by row. The tokens lie on the matrix unit's fixed side of 64.
//
// With GROUPED, a has a scale for each 128 of a row and w one for each 128 by 128. Otherwise each has one
// for a row, or one for all.
#include "block.cuh"

constexpr int BAND = 128;
// A warpgroup has STRIPS strips of 64 tokens by WIDTH channels. Fewer tokens than 64 are followed by
// weights, whose products go to rows that nobody reads.
constexpr int STRIPS = (TOKENS - 1) / (64 * DOWN) + 1, SUMS = WIDTH / 2;
// A block starts at a multiple of this. Results are stored in fours.
constexpr int GRAIN = GROUPED ? WIDTH & -WIDTH : 4;
static_assert(!PERSISTS && DEPTH == ROW_BYTES && WIDTH * ACROSS == CHANNELS && WIDTH <= BAND &&
              TOKENS + CHANNELS >= 64);

struct alignas(1024) Stage {
  u8 tokens[TOKENS * ROW_BYTES], weights[CHANNELS * ROW_BYTES];
#if GROUPED
  float token_scales[TOKENS], band_scales[4];
#endif
};
// Each lane answers for the scales that it read itself, which lets compute-sanitizer follow them.
using Fp8Block = Block<Stage, 8, GROUPED ? WARP : 1>;
// Two products in flight hide the wait for each, but take the registers of a second partial sum.
constexpr bool IN_PAIRS = (STRIPS + 2) * SUMS <= 192;
using Share = Registers<(STRIPS + 1 + IN_PAIRS) * SUMS + 40>;

INLINE void multiply(float (&sums)[SUMS], u32 tokens, u32 weights, u32 adds) {
  // clang-format off
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " INPUT_2 ", 0;"
               DESCRIPTOR("a", INPUT_0) DESCRIPTOR("w", INPUT_1)
               "wgmma.mma_async.sync.aligned." SHAPE "k32.f32.e4m3.e4m3 " SUM_NAMES ", a, w, adds, 1, 1; }"
               : SUM_OPERANDS(sums)
               : "r"(tokens), "r"(weights), "r"(adds));
  // clang-format on
}

// One strip over one step. The unit keeps about 14 bits of a sum, so these are added in float32.
struct Part {
  float sums[SUMS], rows[2], bands[2];

  INLINE void start(u32 tokens, u32 weights) {
    pin(sums);
    begin_products();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      multiply(sums, tokens + 2 * quarter, weights + 2 * quarter, quarter > 0);
    commit_products();
  }

  INLINE void load_scales(const Stage& stage, u32 row, u32 band) {
#if GROUPED
    __syncwarp();  // keeps the compiler from putting these loads between the instructions of a product
    rows[0] = stage.token_scales[row % TOKENS], rows[1] = stage.token_scales[(row + 8) % TOKENS];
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
template <int IN_FIRST_BAND = WIDTH>
INLINE void sum_up(Fp8Block& block, const Place& place, const Seat& seat, float (&sums)[STRIPS][SUMS]) {
  const u32 top = seat.down * STRIPS * 64, left = seat.across * WIDTH,
            start = u32(place.channel) % BAND + left;
  if constexpr (GROUPED && IN_FIRST_BAND > GRAIN) {
    if (BAND - start % BAND < IN_FIRST_BAND) return sum_up<IN_FIRST_BAND - GRAIN>(block, place, seat, sums);
  }
  const u32 tokens = describe(block.stages[0].tokens + top * ROW_BYTES);
  const u32 weights = describe(block.stages[0].weights + left * ROW_BYTES);
  auto start_part = [&](Part& part, int stage, int strip) {
    const u32 offset = stage * (sizeof(Stage) / 16);
    part.load_scales(block.stages[stage], top + 64 * strip + 16 * seat.warp + seat.lane / 4, start / BAND);
    part.start(tokens + offset + strip * (64 * ROW_BYTES / 16), weights + offset);
  };

  Fp8Block::Cursor cursor{seat.slice};
  int done = seat.slice;
  bool ready = false;
  auto next_stage = [&] {
    const int stage = cursor.stage;
    if (!ready) block.filled[stage].wait(cursor.parity);
    cursor.advance(SLICES), ready = false;
    return stage;
  };
  // Asking while the unit works takes the barrier's delay out of the gap between two products.
  auto look_ahead = [&] { ready = block.filled[cursor.stage].has_passed(cursor.parity); };

  if constexpr (IN_PAIRS) {
    constexpr int STEPS = 2 / STRIPS;
#pragma unroll 1
    for (; done + (STEPS - 1) * SLICES < place.steps; done += STEPS * SLICES) {
      Part first, second;
      const int stage = next_stage();
      start_part(first, stage, 0);
      const int other = STEPS == 2 ? next_stage() : stage;
      start_part(second, other, STRIPS - 1);
      wait_for_products<1>();
      if (STEPS == 2) block.release(stage, done, place, seat);
      first.add_to<IN_FIRST_BAND>(sums[0]);
      look_ahead();
      wait_for_products<0>();
      block.release(other, done + (STEPS - 1) * SLICES, place, seat);
      second.add_to<IN_FIRST_BAND>(sums[STRIPS - 1]);
    }
  }
  if constexpr (!IN_PAIRS || STRIPS == 1) {
#pragma unroll 1
    for (; done < place.steps; done += SLICES) {
      const int stage = next_stage();
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        Part part;
        start_part(part, stage, strip);
        if (strip == STRIPS - 1) look_ahead();
        wait_for_products<0>();
        if (strip == STRIPS - 1) block.release(stage, done, place, seat);
        part.add_to<IN_FIRST_BAND>(sums[strip]);
      }
    }
  }
}

KERNEL product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const float* a_scale,
               i64 a_scale_stride, i64 a_scale_k_stride, const float* w_scale, i64 w_scale_stride,
               i64 w_scale_k_stride, const BIAS* bias, OUT* out, int m, int n, int k, int copied) {
  const Place place(m, n, k, copied, GRAIN);
  const Seat seat;
  if (threadIdx.x == MULTIPLYING_THREADS) fetch_map(w), fetch_map(a);
  Fp8Block& block = Fp8Block::start(GROUPED ? 1 + WARP : 1);

  if (seat.multiplies()) {
    Share::for_multiplying();
    float sums[STRIPS][SUMS] = {};
    sum_up(block, place, seat, sums);
    block.finish(place, out, n, [&] {
#pragma unroll
      for (int at = 0; at < STRIPS * SUMS; at += 2) {
        const int strip = at / SUMS, own = at % SUMS;
        const int token = 64 * (seat.down * STRIPS + strip) + 16 * seat.warp + seat.lane / 4 + own % 4 * 4;
        const int channel = seat.across * WIDTH + own / 4 * 8 + seat.lane % 4 * 2;
        if (TOKENS >= 64 || token < TOKENS)
          *reinterpret_cast<float2*>(&block.sums[seat.slice][token][channel]) = {sums[strip][own],
                                                                                 sums[strip][own + 1]};
      }
    });
    return;
  }
  Share::for_loading();
  Fp8Block::Cursor cursor{0};
  if (seat.warp == 0 && seat.lane == 0) {
    wait_for_previous_kernel();
    block.fill(place, cursor, [&](Stage& stage, Barrier& filled, int step) {
      filled.arrive_and_expect(place.token_bytes() + sizeof(stage.weights));
      copy_weights(stage.weights, filled, w, step * DEPTH, place, weight_policy(m));
      copy_tokens(stage.tokens, filled, a, step * DEPTH, place);
    });
  } else if (seat.warp >= 2) {
    const OuterScale tokens{GROUPED ? nullptr : a_scale, a_scale_stride, false};
    const OuterScale channels{GROUPED ? nullptr : w_scale, w_scale_stride, false};
    block.load_outer(place, tokens, channels, 1.0f, bias, m, n);
  }
#if GROUPED
  else if (seat.warp == 1) {
    const float* band = w_scale + min(place.channel / BAND + seat.lane, (n - 1) / BAND) * w_scale_stride;
    wait_for_previous_kernel();
    block.fill(place, cursor, [&](Stage& stage, Barrier& filled, int step) {
      if (seat.lane < 4) copy_float(stage.band_scales + seat.lane, band + step * w_scale_k_stride);
      const float* scale = a_scale + step * a_scale_k_stride + (place.token + seat.lane) * a_scale_stride;
#pragma unroll
      for (int first = 0; first < TOKENS; first += WARP, scale += WARP * a_scale_stride)
        if (first + seat.lane < place.tokens) copy_float(stage.token_scales + first + seat.lane, scale);
      filled.arrive_after_copies();
    });
    wait_for_floats();
  }
#endif
  block.follow();
}
