// The prefill's shared memory, and how keys and values get there.
//
// A thread widens 16 codes of a key to two chunks of 16 bytes: the even pairs and the odd ones. With LANES
// threads to a key, the pair c of chunk LANES * odd + lane has the columns 16 * lane + 4 * c + 2 * odd and
// the next. That order is free of bank conflicts, and gives a consumer four adjacent columns of a query or
// result.
#pragma once
#include "attention_entry.cuh"

constexpr int CONSUMERS = 2, STAGES = 2, PANELS = CHUNKS / 8;
constexpr u32 NAN_CODES = 0x7F7F7F7F;

// 16-bit values, in panels of 64 columns.
template <int ROWS>
struct alignas(1024) Operand {
  u8 panels[PANELS][ROWS * ROW_BYTES];

  INLINE u8* chunk(u32 row, u32 index) { return panels[index / 8] + swizzled(row, index % 8); }
  static INLINE u32 offset_of_16_columns(int block) {
    return block / 4 * (ROWS * ROW_BYTES / 16) + block % 4 * 2;
  }
};

constexpr int KEYS_A_THREAD = BLOCK_N * LANES / WARPGROUP;

// The keys or the values, on their way to the consumers.
struct Stream {
  Operand<BLOCK_N> stages[STAGES];
  uint4 codes[KEYS_A_THREAD][WARPGROUP];
};
struct Barriers {
  Barrier full[STAGES], empty[STAGES];
};

struct Shared {
  Stream keys, values;
  Operand<64> queries[CONSUMERS];
  Barriers of_keys, of_values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// It brings the keys or the values. A thread's rows start at a multiple of their count, and come in RUNS,
// each within one page.
template <typename Type>
struct Producer {
  static constexpr int RUN = smaller(PAGE_SIZE & -PAGE_SIZE, KEYS_A_THREAD), RUNS = KEYS_A_THREAD / RUN;

  Stream& stream;
  Barriers& barriers;
  const Pages cache;
  RingState<STAGES> state;

  static INLINE u32 thread() { return threadIdx.x % WARPGROUP; }
  static INLINE u32 top() { return thread() / LANES * KEYS_A_THREAD; }

  // The slots and the table's entries past the end may hold anything, and are never read.
  static INLINE TABLES page_of(const Work& work, const TABLES* table, int key) {
    return key < work.end ? table[u32(key) / PAGE_SIZE] : 0;
  }

  // A page that is out of range reads as NaN.
  INLINE void fetch(const Work& work, const TABLES* table, int key, TABLES page) const {
    const u32 column = thread() % LANES * 16;
#pragma unroll 1
    for (int run = 0; run < RUNS; ++run, key += RUN) {
      if (run > 0) page = page_of(work, table, key);
      const int count = work.end - key, skipped = WINDOWED ? work.first_key - key : 0;
      const u8* from = cache.codes + work.kv_head * cache.head_stride + column + page * cache.page_stride +
                       u32(key) % PAGE_SIZE * cache.slot_stride;
      uint4* to = &stream.codes[run * RUN][thread()];
      if (page >= 0 && page < cache.count) {
#pragma unroll
        for (int at = 0; at < RUN; ++at, from += cache.slot_stride)
          copy_chunk(to + at * WARPGROUP, from, at >= skipped && at < count && column < HEAD_SIZE);
      } else {
#pragma unroll 1
        for (int at = 0; at < RUN; ++at) {
          const u32 word = at >= skipped && at < count ? NAN_CODES : 0;
          to[at * WARPGROUP] = {word, word, word, word};
        }
      }
    }
  }

  INLINE void widen_codes() const {
    constexpr int BATCH = 2;
#pragma unroll
    for (int first = 0; first < KEYS_A_THREAD; first += BATCH) {
      uint4 codes[BATCH];
#pragma unroll
      for (int at = 0; at < BATCH; ++at) codes[at] = stream.codes[first + at][thread()];
#pragma unroll
      for (int at = 0; at < 2 * BATCH; ++at) {
        const uint4 x = codes[at / 2];
        auto pair = [&](u32 word) { return decode_e4m3(half_of(word, at % 2), (Type*)nullptr); };
        u8* to = stream.stages[state.stage].chunk(top() + first + at / 2, at % 2 * LANES + thread() % LANES);
        *reinterpret_cast<uint4*>(to) = {pair(x.x), pair(x.y), pair(x.z), pair(x.w)};
      }
    }
  }

  // Each thread widens only what it fetched itself, a step earlier.
  INLINE void bring(const Work& work, const TABLES* table) {
    int key = work.start + top();
    TABLES page = page_of(work, table, key);
#pragma unroll 1
    for (int left = work.steps(); left > 0; --left, state.advance()) {
      fetch(work, table, key, page);
      page = page_of(work, table, key += BLOCK_N);
      barriers.empty[state.stage].wait(state.parity ^ 1);
      wait_for_all_copies();
      widen_codes();
      publish_stores();
      barriers.full[state.stage].arrive();
    }
  }

  INLINE void run(const Call& call) {
    call.batch.each_work(
        [&](const Work& work) { bring(work, call.tables + work.sequence * call.table_stride); });
  }
};
