// Reading a tile's queries and writing its results. Lane 4r + c has the columns 4c to 4c + 3 of each 16, for
// a row and for the `lower` one, eight rows down.
#pragma once
#include "attention_schedule.cuh"
#include "softmax.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr int LANES = BLOCK_D / 16, CHUNKS = 2 * LANES;
static_assert(sizeof(QUERY) == 2 && HEAD_SIZE % 16 == 0);

INLINE float not_a_number() { return __int_as_float(0x7FC00000); }

INLINE int row_of(int lower) {
  return threadIdx.x / WARP * 16 % BLOCK_M + threadIdx.x % WARP / 4 + 8 * lower;
}

struct Queries {
  const QUERY* data;
  i64 token_stride, head_stride;
  float softmax_scale;

  // Each row goes to float16 over a power of two, its unit, that takes it to the top of that range. The
  // first LANES chunks that `keep` gets are the lane's first pairs of columns, and the rest its second.
  template <typename Keep>
  INLINE void load(const Work& work, float (&units)[2], Keep keep) const {
    uint2 fours[2][LANES];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // The rows past the end repeat the last.
      const u32 row = min(work.first_row + row_of(lower), work.rows - 1);
      const QUERY* from = data + (work.first_token + row / GROUP) * token_stride +
                          (work.kv_head * GROUP + row % GROUP) * head_stride + threadIdx.x % 4 * 4;
#pragma unroll
      for (int at = 0; at < LANES; ++at)
        fours[lower][at] = 16 * at < HEAD_SIZE ? *reinterpret_cast<const uint2*>(from + 16 * at) : uint2{};
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      auto value = [&](int chunk, int which) {
        const uint2 four = fours[lower][chunk % LANES];
        return widen(QUERY{half_of(chunk < LANES ? four.x : four.y, which)});
      };
      float amax = 0x1p-60f;
#pragma unroll
      for (int at = 0; at < 2 * CHUNKS; ++at) amax = fmaxf(amax, fabsf(value(at / 2, at % 2)));
      const int unit = (__float_as_int(fminf(row_max(amax), 0x1p127f)) & 0x7F800000) - (14 << 23);
      const float inverse = __int_as_float(0x7F000000 - unit);
      units[lower] = __int_as_float(unit);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk)
        keep(lower, chunk, narrow(value(chunk, 0) * inverse, value(chunk, 1) * inverse, (float16*)nullptr));
    }
  }
};

struct Outputs {
  QUERY* out;
  float *parts, *log_sums, *lse;
  const SINKS* sinks;

  // A tile with one chunk goes to `out`, and any other to the parts, to be merged. `sum_of` takes `lower`,
  // which 16 columns, and which of the lane's four.
  template <typename Sum>
  INLINE void store(const Work& work, int heads, const Softmax& softmax, float v_scale, Sum sum_of) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float sum = row_sum(softmax.sums[lower]);
      const u32 row = work.first_row + row_of(lower), head = work.kv_head * GROUP + row % GROUP;
      if (row >= work.rows) continue;
      const bool is_whole = work.chunks == 1, is_first_lane = threadIdx.x % 4 == 0;
      const i64 place = is_whole ? i64(work.first_token + row / GROUP) * heads + head
                                 : i64(work.program) * VALID_ROWS + row_of(lower);
      // What spoils a result spoils its log-sum.
      float log_sum = v_scale != v_scale ? v_scale
                      : sum == 0         ? NO_SCORE
                                         : softmax.bases[lower] + __log2f(sum);
      float share = sum == 0 ? 1.0f : __frcp_rn(sum);
      if (is_whole && sinks) {
        const float sink = widen(sinks[head]) * LOG2_E, lead = sink - log_sum;
        share *= __frcp_rn(1.0f + exp2f(lead));
        log_sum = fmaxf(log_sum, sink) + __log2f(1.0f + exp2f(-fabsf(lead)));
      }
      if (!is_whole && is_first_lane) log_sums[place] = log_sum;
      if (is_whole && lse && is_first_lane)
        lse[place] = log_sum <= NO_SCORE ? -infinity() : log_sum * (1 / LOG2_E);
#pragma unroll
      for (int at = 0; at < HEAD_SIZE / 16; ++at) {
        // The scale comes last, since over a large sum it could underflow.
        auto result = [&](int column) { return sum_of(lower, at, column) * share * v_scale; };
        const i64 offset = place * HEAD_SIZE + 16 * at + threadIdx.x % 4 * 4;
        if (is_whole) {
          *reinterpret_cast<uint2*>(out + offset) = {narrow(result(0), result(1), out),
                                                     narrow(result(2), result(3), out)};
        } else {
          *reinterpret_cast<float4*>(parts + offset) = {result(0), result(1), result(2), result(3)};
        }
      }
    }
  }
};
