// Decode attention over pages of E4M3 codes.
//
// A warp takes a KV head's queries through one chunk of its keys, and waits for no other. It fetches the
// codes by cp.async, STAGES steps ahead, and widens them in registers for mma.sync.
//
// Scores are summed from float16, as in the prefill. A probability is the sum of two bfloat16 values, which
// have the range that an attention sink needs, and more than float16's precision.
#include "attention_entry.cuh"
#include "decode_schedule.cuh"

static_assert(BLOCK_M == 16 && BLOCK_N == 16 && PAGE_SIZE % BLOCK_N == 0 && BLOCK_D <= ROW_BYTES);

constexpr u32 TILE_BYTES = BLOCK_N * ROW_BYTES, STAGE_BYTES = 2 * TILE_BYTES;  // keys, and then values
static_assert(WARPS * STAGES * STAGE_BYTES <= SHARED_BYTES);

INLINE u32 lane() { return threadIdx.x % WARP; }

// A lane's place in a stage, which moves round the warp's ring of them.
struct Cursor {
  u32 address, last;

  // The shuffle makes the compiler keep this in a register, whole. If a part of the address is uniform,
  // ptxas makes an illegal instruction of a cp.async with an L2 policy.
  INLINE Cursor(u32 ring, u32 row, u32 chunk)
      : address(__shfl_sync(~0u, ring + swizzled(row, chunk), lane())),
        last(address + (STAGES - 1) * STAGE_BYTES) {}
  INLINE u32 moved(u32 rows, u32 chunks) const {
    return (address ^ (rows % 8 ^ chunks) * 16) + rows * ROW_BYTES;
  }
  INLINE void advance() { address += (address == last ? 1 - STAGES : 1) * int(STAGE_BYTES); }
};

// Each lane holds the page of one step. A load at every step would wait behind the copies in flight.
struct PageReader {
  const TABLES* table;
  int key, end, count;
  TABLES upcoming = load();
  u32 own = 0, step = 0;
  bool has_bad_page = false;

  // The entries past the end may hold anything, and are never read.
  INLINE TABLES load() const { return key < end ? table[u32(key) / PAGE_SIZE] : 0; }

  // It is always inside the cache.
  INLINE u32 next() {
    if (step % WARP == 0) {
      const bool is_inside = upcoming >= 0 && upcoming < count;
      has_bad_page |= !is_inside && key < end;
      own = is_inside ? upcoming : 0;
      key += WARP * BLOCK_N;
      upcoming = load();
    }
    return __shfl_sync(~0u, own, step++);
  }
};

// Each LANES lanes fetch a row. The slots that the token does not see may hold anything, and become zeros.
struct Fetcher {
  const Call& call;
  const Work& work;
  Cursor to;
  int key = work.start;
  const int top = lane() / LANES, column = lane() % LANES * 16;
  const u8 *const keys = own_part(call.keys), *const values = own_part(call.values);
  PageReader pages{call.tables + work.sequence * call.table_stride, key + int(lane()) * BLOCK_N, work.end,
                   call.keys.count};

  INLINE const u8* own_part(const Pages& cache) const {
    const u8* part = cache.codes + work.kv_head * cache.head_stride + top * cache.slot_stride + column;
    // Otherwise the compiler works it out again at each step.
    asm("" : "+l"(part));
    return part;
  }

  INLINE void copy(u32 offset, const u8* from, const Pages& cache, u32 page) const {
    const int count = HEAD_SIZE == BLOCK_D || column < HEAD_SIZE ? work.end - key - top : 0;
    const int skipped = work.first_key - key - top;
    from += page * cache.page_stride + u32(key) % PAGE_SIZE / BLOCK_N * BLOCK_N * cache.slot_stride;
#pragma unroll
    for (int down = 0; down < BLOCK_N; down += WARP / LANES)
      stream_chunk(to.moved(down, 0) + offset, from + down * cache.slot_stride,
                   (!WINDOWED || down >= skipped) && down < count);
  }

  INLINE void fetch() {
    if (key < work.end) {
      const u32 page = pages.next();
      copy(0, keys, call.keys, page);
      copy(TILE_BYTES, values, call.values, page);
      key += BLOCK_N;
      to.advance();
    }
    commit_copies();
  }
};

// A lane's codes of one step. Each four words have 32 columns, down the keys first and then across.
struct Codes {
  static constexpr int FOURS = (HEAD_SIZE + 31) / 32;

  u32 keys[FOURS][4], values[FOURS][4];

  INLINE Codes(const Cursor& stage) {
#pragma unroll
    for (int four = 0; four < FOURS; ++four) load_matrices(keys[four], stage.moved(0, 2 * four));
#pragma unroll
    for (int four = 0; four < FOURS; ++four)
      load_transposed_matrices(values[four], stage.moved(0, 2 * four) + TILE_BYTES);
  }

  INLINE void add_scores(float (&scores)[BLOCK_N / 2], const u32 (&queries)[LANES][4]) const {
    constexpr float16* type = nullptr;
#pragma unroll
    for (int at = 0; at < 4 * FOURS; ++at) {
      const u32 word = keys[at / 4][at % 4];
      const u32 pairs[2] = {decode_e4m3(half_of(word, 0), type), decode_e4m3(half_of(word, 1), type)};
      mma_sync(scores + at % 2 * 4, queries[at / 2], pairs, type);
    }
  }

  // For each 16 columns, the operand of the even ones and then that of the odd. A word has two columns of
  // one key, and then those of the next.
  INLINE void widen_values(u32 (&pairs)[2 * FOURS][4]) const {
#pragma unroll
    for (int at = 0; at < 8 * FOURS; ++at) {
      const int chunk = at / 4, is_odd = at / 2 % 2, is_lower = at % 2;
      const u32 by_columns = pick_bytes(values[chunk / 2][chunk % 2 * 2 + is_lower], 0, 0x3120);
      pairs[chunk][at % 4] = decode_e4m3(half_of(by_columns, is_odd), (bfloat16*)nullptr);
    }
  }
};

INLINE void add_values(float (&sums)[LANES][2][4], const float (&exact)[BLOCK_N / 2],
                       const u32 (&values)[2 * Codes::FOURS][4]) {
  constexpr bfloat16* type = nullptr;
  u32 probs[2][4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    probs[0][at] = narrow(exact[2 * at], exact[2 * at + 1], type);
    auto rest = [&](int which) {
      return exact[2 * at + which] - widen(bfloat16{half_of(probs[0][at], which)});
    };
    probs[1][at] = narrow(rest(0), rest(1), type);
  }
#pragma unroll
  for (const auto& part : probs) {
#pragma unroll
    for (int at = 0; at < HEAD_SIZE / 8; ++at)
      mma_sync(sums[at / 2][at % 2], part, values[at / 2] + at % 2 * 2, type);
  }
}

INLINE void attend(const Call& call) {
  extern __shared__ __align__(1024) u8 memory[];
  const u32 ring = shared_address(memory) + threadIdx.x / WARP * STAGES * STAGE_BYTES;
  pdl_wait();
  Work work;
  if (!find_chunk(call.batch, blockIdx.x * WARPS + warp_index(), work)) return;
  Fetcher fetcher{call, work, {ring, lane() / LANES, lane() % LANES}};
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) fetcher.fetch();

  const float v_scale = call.values.scale_or_nan(work.kv_head);
  u32 queries[LANES][4];
  Softmax softmax = call.start(work, [&](int lower, int chunk, u32 pair) {
    queries[chunk % LANES][chunk / LANES * 2 + lower] = pair;
  });
  float sums[LANES][2][4] = {};
  Cursor stage{ring, lane() % 16, lane() / 16};
#pragma unroll 1
  for (int first = work.start; first < work.end; first += BLOCK_N, stage.advance()) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    const Codes codes(stage);
    __syncwarp();
    fetcher.fetch();
    float scores[BLOCK_N / 2] = {};
    u32 values[2 * Codes::FOURS][4];
    codes.add_scores(scores, queries);
    // This fills the waits between those MMAs, so it must not sink below the branches.
    codes.widen_values(values), pin(values);
    softmax.mask(scores, first);
    if (is_so_in_any_lane(softmax.is_outgrown_by(scores))) {
      softmax.raise_bases(scores);
#pragma unroll
      for (int at = 0; at < BLOCK_D / 2; ++at)
        sums[at / 8][at / 4 % 2][at % 4] *= softmax.rescales[at / 2 % 2];
    }
    softmax.exponentiate(scores);
    add_values(sums, scores, values);
  }
  pdl_trigger();
  const bool is_bad = work.is_bad || is_so_in_any_lane(fetcher.pages.has_bad_page);
  call.outputs.store(
      work, call.batch.kv_heads * GROUP, softmax, is_bad ? not_a_number() : v_scale,
      [&](int lower, int at, int column) { return sums[at][column % 2][2 * lower + column / 2]; });
}
