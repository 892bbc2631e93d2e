// Which queries and keys a program takes. This is triton/attention/scheduler.py, and must stay so: Triton's
// kernels take the other sequences and merge the chunks.
#pragma once
#include "ptx.cuh"

struct Work {
  int program, kv_head, sequence, first_token, first_row, rows, history, first_key, start, end, chunks;
  bool is_bad;

  // A chunk with no key still takes a step, which gives it its zeros.
  INLINE int steps() const { return max((end - start + BLOCK_N - 1) / BLOCK_N, 1); }

  INLINE u32 span(int end_key) const { return max(end_key - (first_key & -16), 1); }
  INLINE void take_chunk(int chunk, int end_key) {
    const int size = ((span(end_key) - 1) / (chunks * BLOCK_N) + 1) * BLOCK_N;
    start = (first_key & -16) + chunk * size;
    end = min(start + size, end_key);
  }
};

struct Batch {
  const KV_LENS* kv_lens;
  const STARTS* starts;
  int sequences, tokens, capacity, splits, programs, kv_heads, min_rows, window;

  INLINE int first_token(int sequence) const { return min(max(i64(starts[sequence]), 0ll), i64(tokens)); }
  INLINE int first_tile(int sequence) const {
    return u32(first_token(sequence)) * GROUP / BLOCK_M + sequence;
  }

  INLINE int even_chunks(u32 span) const { return min(max(span / MIN_CHUNK, 1), splits); }

  // False for a spare program.
  INLINE bool find(int program, Work& work) const {
    const int slot = u32(program) / kv_heads, tile = u32(slot) / splits, chunk = slot - tile * splits;
    int sequence = 0;
    for (int above = sequences; above - sequence > 1;) {
      const int middle = (sequence + above) / 2;
      (first_tile(middle) <= tile ? sequence : above) = middle;
    }
    work.program = program, work.kv_head = program - slot * kv_heads, work.sequence = sequence;
    work.first_token = first_token(sequence);
    work.first_row = max(tile - first_tile(sequence), 0) * BLOCK_M;
    const int own_tokens = first_token(sequence + 1) - work.first_token;
    work.rows = own_tokens * GROUP;
    if (work.first_row >= work.rows || (work.rows < min_rows && sequences > 1)) return false;

    const i64 length = kv_lens[sequence], floor = max(i64(starts[max(sequence - 1, 0)]), 0ll);
    work.is_bad =
        starts[sequence] < floor || starts[sequence + 1] > tokens || length < 0 || length > capacity;
    int end_key = work.is_bad ? 0 : length;
    work.history = end_key - own_tokens;
    if (CAUSAL) end_key = min(end_key, work.history + (work.first_row + BLOCK_M - 1) / GROUP + 1);
    work.first_key = WINDOWED ? max(work.history + work.first_row / GROUP + 1 - window, 0) : 0;
    work.chunks = even_chunks(work.span(end_key));
    work.take_chunk(chunk, end_key);
    return chunk < work.chunks;
  }

  // The last tiles of a causal sequence have the most keys, so they come first. Dealing them out to and fro
  // gives each CTA about as many keys.
  template <typename Attend>
  INLINE void each_work(Attend attend) const {
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const int dealt = turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (dealt >= programs) break;
      if (Work work; find(programs - 1 - dealt, work)) attend(work);
    }
  }
};
