// The arguments that the prefill and the decode share. Each defines its own `attend`.
#pragma once
#include "attention_rows.cuh"

// The keys or the values.
struct Pages {
  const u8* codes;
  i64 page_stride, slot_stride, head_stride;
  const float* scales;
  i64 scale_stride;
  int count;

  INLINE float scale_or_nan(int head) const {
    const float scale = scales[head * scale_stride];
    return scale >= 0x1p-126f && scale <= 0x1p126f ? scale : not_a_number();
  }
};

struct Call {
  Queries queries;
  Pages keys, values;
  const TABLES* tables;
  i64 table_stride;
  Batch batch;
  Outputs outputs;

  // The softmax of a tile before its first key. Its queries go to `keep`.
  template <typename Keep>
  INLINE Softmax start(const Work& work, Keep keep) const {
    const float factor = keys.scale_or_nan(work.kv_head) * queries.softmax_scale * LOG2_E;
    Softmax softmax;
    queries.load(work, softmax.factors, keep);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int position = work.history + (ONE_TOKEN_EACH ? 0 : u32(work.first_row + row_of(lower)) / GROUP);
      softmax.factors[lower] *= factor;
      softmax.first_visible[lower] = position + 1 - batch.window;
      softmax.end_visible[lower] = CAUSAL ? min(position + 1, work.end) : work.end;
    }
    return softmax;
  }
};

constexpr int THREADS = WARPS * WARP;

INLINE void attend(const Call& call);

extern "C" __global__ __launch_bounds__(THREADS, 1) void attention(
    const QUERY* query, i64 token_stride, i64 head_stride, float softmax_scale, const u8* keys,
    i64 k_page_stride, i64 k_slot_stride, i64 k_head_stride, const float* k_scale, i64 k_scale_stride,
    const u8* values, i64 v_page_stride, i64 v_slot_stride, i64 v_head_stride, const float* v_scale,
    i64 v_scale_stride, int page_count, const TABLES* tables, i64 table_stride, const KV_LENS* kv_lens,
    const STARTS* starts, int sequences, int tokens, int capacity, int splits, int programs, int kv_heads,
    int min_rows, int window, QUERY* out, float* parts, float* log_sums, float* lse, const SINKS* sinks) {
  attend({{query, token_stride, head_stride, softmax_scale},
          {keys, k_page_stride, k_slot_stride, k_head_stride, k_scale, k_scale_stride, page_count},
          {values, v_page_stride, v_slot_stride, v_head_stride, v_scale, v_scale_stride, page_count},
          tables,
          table_stride,
          {kv_lens, starts, sequences, tokens, capacity, splits, programs, kv_heads, min_rows, window},
          {out, parts, log_sums, lse, sinks}});
}
