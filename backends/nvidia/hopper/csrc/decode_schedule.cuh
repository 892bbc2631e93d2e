// The schedule of a batch with one token for each sequence. See attention_schedule.cuh.
#pragma once
#include "attention_schedule.cuh"

// All the keys that a sequence's token sees.
INLINE Work whole_sequence(const Batch& batch, int sequence) {
  const i64 length = batch.kv_lens[sequence];
  Work work{};
  work.sequence = work.first_token = sequence, work.rows = GROUP;
  work.is_bad = length < 0 || length > batch.capacity;
  work.end = work.is_bad ? 0 : length;
  work.history = work.end - 1;
  work.first_key = WINDOWED ? max(work.end - batch.window, 0) : 0;
  return work;
}

struct Place {
  int sequence, chunk, chunks;
};

// The sequences share the slots by their lengths. Each lane looks at a run of them.
INLINE Place balanced_place(const Batch& batch, int slot) {
  constexpr int RUN = larger(BALANCED_SEQUENCES / WARP, 1);
  const int lane = threadIdx.x % WARP;
  int counts[RUN];  // of keys, and then of chunks
  i64 all_keys = 0;
#pragma unroll
  for (int at = 0; at < RUN; ++at) {
    const Work work = whole_sequence(batch, min(lane * RUN + at, batch.sequences - 1));
    counts[at] = lane * RUN + at < batch.sequences ? work.span(work.end) : 0;
    all_keys += counts[at];
  }
#pragma unroll
  for (int apart = 1; apart < WARP; apart *= 2) all_keys += __shfl_xor_sync(~0u, all_keys, apart);
  const float chunks_per_key = fminf(__fdiv_rn(batch.splits, all_keys), 1.0f / MIN_CHUNK);
  int own = 0;
#pragma unroll
  for (int& count : counts) {
    count = count ? max(int(fmaf(count, chunks_per_key, 0.01f)), 1) : 0;
    own += count;
  }
  int so_far = own;
#pragma unroll
  for (int apart = 1; apart < WARP; apart *= 2) {
    const int before = __shfl_up_sync(~0u, so_far, apart);
    if (lane >= apart) so_far += before;
  }
  // At most one lane finds the slot, and the others add zeros.
  Place place{};
  int chunk = slot - (so_far - own);
#pragma unroll
  for (int at = 0; at < RUN; chunk -= counts[at++])
    if (chunk >= 0 && chunk < counts[at]) place = {lane * RUN + at, chunk, counts[at]};
  return {__reduce_add_sync(~0u, place.sequence), __reduce_add_sync(~0u, place.chunk),
          __reduce_add_sync(~0u, place.chunks)};
}

// False for a spare program.
INLINE bool find_chunk(const Batch& batch, int program, Work& work) {
  if (program >= batch.programs) return false;
  const int slot = u32(program) / batch.kv_heads;
  const Place place =
      BALANCED_SEQUENCES ? balanced_place(batch, slot) : Place{slot / batch.splits, slot % batch.splits};
  work = whole_sequence(batch, place.sequence);
  work.program = program, work.kv_head = program - slot * batch.kv_heads;
  work.chunks = BALANCED_SEQUENCES ? place.chunks : batch.even_chunks(work.span(work.end));
  if (place.chunk >= work.chunks) return false;
  work.take_chunk(place.chunk, work.end);
  return true;
}
