// What the product kernels share: a block's place, its ring of stages, and its way out.
//
// A block computes TOKENS by CHANNELS results, DEPTH columns a step. One warpgroup loads, and DOWN x ACROSS x
// SLICES others multiply; slices take the steps in turn. In a cluster, SPLITS blocks each sum a part of K.
// TOKEN_SHARERS blocks have the same tokens and WEIGHT_SHARERS the same weights; each loads a part for all.
// If it PERSISTS, a block takes one tile after another, and its ring runs on from each into the next.
#pragma once
#include "ptx.cuh"

constexpr int WARP = 32, WARPGROUP = 128, ROW_BYTES = 128;
constexpr int MULTIPLIERS = DOWN * ACROSS * SLICES, MULTIPLYING_THREADS = MULTIPLIERS * WARPGROUP;
constexpr int SHARERS = TOKEN_SHARERS * WEIGHT_SHARERS, CLUSTER = SPLITS * SHARERS;

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int larger(int a, int b) { return a < b ? b : a; }

#define KERNEL \
  extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(MULTIPLYING_THREADS + WARPGROUP, 1) void

// The copy engine takes several times as long over rows outside a tensor, so a block avoids them. The tokens
// are divided evenly, `copied` to a sharer, and the last channels move back by a multiple of `grain`.
struct Place {
  int rank, token, tokens, copied, channel, first_own_channel, first_step, steps, later_turns;

  // Clusters go down a band of tokens and then across, so those that run together read the same data.
  INLINE Place(int m, int n, int k, int copied, int grain, int turn = 0) : copied(copied) {
    constexpr u32 HEIGHT = TOKENS * WEIGHT_SHARERS, BAND = 2048 / HEIGHT;
    const u32 down = (m - 1) / HEIGHT + 1, across = u32(n - 1) / (CHANNELS * TOKEN_SHARERS) + 1;
    const u32 clusters = gridDim.x / CLUSTER, cluster = turn * clusters + blockIdx.x / CLUSTER;
    const u32 top = down <= BAND ? 0 : cluster / (BAND * across) * BAND;
    const u32 within = cluster - top * across, height = min(down - top, BAND),
              all_steps = (k - 1) / DEPTH + 1;
    later_turns = PERSISTS ? (down * across - 1 - cluster) / clusters : 0;
    rank = blockIdx.x % CLUSTER;
    token = ((top + within % height) * WEIGHT_SHARERS + weight_share()) * copied * TOKEN_SHARERS;
    tokens = min(copied * TOKEN_SHARERS, m - token);
    first_own_channel = (within / height * TOKEN_SHARERS + token_share()) * CHANNELS;
    channel = min(first_own_channel, (max(n - CHANNELS, 0) + grain - 1) & -grain);
    first_step = split() * all_steps / SPLITS;
    steps = (split() + 1) * all_steps / SPLITS - first_step;
  }
  INLINE int token_bytes() const { return copied * TOKEN_SHARERS * ROW_BYTES; }
  INLINE int weight_share() const { return rank % WEIGHT_SHARERS; }
  INLINE int token_share() const { return rank / WEIGHT_SHARERS % TOKEN_SHARERS; }
  INLINE int sharer() const { return rank % SHARERS; }
  INLINE int split() const { return rank / SHARERS; }
};

// Which part of the tile a multiplying thread works on.
struct Seat {
  int slice, down, across, warp, lane;

  INLINE Seat() {
    // The shuffle tells the compiler that a whole warp has the same value.
    const int warps_before = __shfl_sync(~0u, threadIdx.x / WARP, 0), group = warps_before / 4;
    slice = group % SLICES, down = group / SLICES % DOWN, across = group / (SLICES * DOWN);
    warp = warps_before % 4, lane = threadIdx.x % WARP;
  }
  INLINE bool multiplies() const { return across < ACROSS; }
};

// A multiplier for each token or channel. With no values it is 1.
struct OuterScale {
  const float* values;
  i64 stride;
  bool divides;

  INLINE float at(int index) const {
    const float value = values ? values[index * stride] : 1.0f;
    return divides ? 1.0f / value : value;
  }
};

// PADDING keeps the threads that write a row of sums in different banks.
// RELEASING_LANES of each warp report that it is done with a stage.
template <typename Stage, int PADDING, int RELEASING_LANES = 1>
struct Block {
  static constexpr int ROOM = (SHARED_BYTES - 4 * (TOKENS + 2 * CHANNELS) - 1024) / sizeof(Stage);
  // With few tokens, a longer ring lets some blocks run ahead and starve the others.
  static constexpr int WANTED = TOKENS > 32 ? ROOM : larger(112 * 1024 / sizeof(Stage), 6);
  // A stage stays with one slice, which could otherwise take an old phase of its barrier for the next.
  static constexpr int STAGES = smaller(ROOM, WANTED) / SLICES * SLICES;
  static constexpr int SCALE_THREADS = 2 * WARP;
  enum { STAGES_ARE_FREE = 1, SUMS_ARE_WRITTEN };

  union {
    Stage stages[STAGES];
    float sums[SLICES][TOKENS][CHANNELS + PADDING];
  };
  float channel_scales[CHANNELS], bias[CHANNELS], token_scales[TOKENS];
  Barrier filled[STAGES], emptied[STAGES], outer_filled, outer_emptied;

  struct Cursor {
    int stage;
    u32 parity = 0;

    INLINE void advance(int by) {
      stage += by;
      if (stage >= STAGES) stage -= STAGES, parity ^= 1;
    }
  };

  static INLINE Block& start(int loading_threads) {
    static_assert(sizeof(Block) <= SHARED_BYTES && STAGES >= 2 * SLICES);
    extern __shared__ __align__(1024) u8 memory[];
    Block& block = *reinterpret_cast<Block*>(memory);
    if (threadIdx.x < STAGES) {
      block.filled[threadIdx.x].init(loading_threads);
      block.emptied[threadIdx.x].init(4 * DOWN * ACROSS * (RELEASING_LANES + SHARERS - 1));
      if (threadIdx.x == 0)
        block.outer_filled.init(SCALE_THREADS), block.outer_emptied.init(MULTIPLYING_THREADS);
      publish_barriers();
    }
    __syncthreads();
    if (SHARERS > 1) cluster_arrive(), cluster_wait();
    return block;
  }

  // Call `load(stage, its barrier, step)` for each step, as soon as that stage is free. A barrier counts as
  // past the phase before its first, so the first round waits for nothing.
  template <typename Load>
  INLINE void fill(const Place& place, Cursor& cursor, Load load) {
#pragma unroll 1
    for (int done = 0; done < place.steps; ++done, cursor.advance(1)) {
      if (PERSISTS || done >= STAGES) emptied[cursor.stage].wait(cursor.parity ^ 1);
      load(stages[cursor.stage], filled[cursor.stage], place.first_step + done);
    }
  }

  // A release that no loader waits for could reach a block that has left. The cap on the turns only
  // keeps the count in 32 bits.
  INLINE void release(int stage, int done, const Place& place, const Seat& seat) {
    if (SHARERS > 1 && done + STAGES >= place.steps * (1 + smaller(place.later_turns, STAGES))) return;
    __syncwarp();
    if (RELEASING_LANES == WARP || seat.lane == 0) emptied[stage].arrive();
    if (seat.lane < SHARERS && seat.lane != place.sharer())
      emptied[stage].arrive_in_block(place.split() * SHARERS + seat.lane);
  }

  // The last two loading warps run this, so that the way out waits for no load.
  INLINE void load_outer(const Place& place, OuterScale a, OuterScale w, float factor, const BIAS* b, int m,
                         int n) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int at = threadIdx.x % SCALE_THREADS; at < CHANNELS; at += SCALE_THREADS) {
      const int channel = min(place.channel + at, n - 1);
      channel_scales[at] = w.at(channel) * factor;
      bias[at] = b ? widen(b[channel]) : -0.0f;
    }
#pragma unroll 1
    for (int at = threadIdx.x % SCALE_THREADS; at < TOKENS; at += SCALE_THREADS)
      token_scales[at] = a.at(min(place.token + at, m - 1));
    outer_filled.arrive();
  }

  // Let `write` put a thread's sums where the stages were. Then add the parts of K in a fixed order, scale,
  // add the bias and round once. Each split does that for its share of the tile.
  template <typename Write>
  INLINE void finish(const Place& place, OUT* out, int n, Write write) {
    meet(STAGES_ARE_FREE, MULTIPLYING_THREADS);
    write();
    outer_filled.wait(0);
    if (SPLITS > 1) {
      cluster_publish(), cluster_wait();
    } else {
      if (SHARERS > 1) cluster_arrive();
      meet(SUMS_ARE_WRITTEN, MULTIPLYING_THREADS);
    }
    // A thread keeps its four channels, and takes every STRIDE-th token.
    constexpr int QUADS = CHANNELS / 4, LINES = MULTIPLYING_THREADS / QUADS, STRIDE = LINES * SPLITS;
    constexpr int TURNS = (TOKENS - 1) / STRIDE + 1, MOST = smaller(16 / (SPLITS * SLICES), 8);
    constexpr int ROUNDS = (TURNS - 1) / MOST + 1, AT_ONCE = (TURNS - 1) / ROUNDS + 1;
    const int column = threadIdx.x % QUADS * 4, line = threadIdx.x / QUADS;
    const int channel = place.channel + column;
    const int tokens = line < LINES && channel >= place.first_own_channel && channel < n ? place.tokens : 0;
    const float4 scale = *reinterpret_cast<float4*>(channel_scales + column);
    const float4 offset = *reinterpret_cast<float4*>(bias + column);
#pragma unroll 1
    for (int first = place.split() * LINES + line; first < tokens; first += AT_ONCE * STRIDE) {
      // Past the end, a turn repeats the first. Skipping it would keep the loads from going out together.
      auto token_of = [&](int turn) {
        return first + turn * STRIDE < tokens ? first + turn * STRIDE : first;
      };
      float4 totals[AT_ONCE];
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn) totals[turn] = total(place, token_of(turn), column);
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn) {
        const float4 x = totals[turn];
        const float own = token_scales[token_of(turn)];
        const u32 low = narrow(x.x * own * scale.x + offset.x, x.y * own * scale.y + offset.y, out);
        const u32 high = narrow(x.z * own * scale.z + offset.z, x.w * own * scale.w + offset.w, out);
        *reinterpret_cast<uint2*>(out + i64(place.token + token_of(turn)) * n + channel) = {low, high};
      }
    }
    // A block must stay for as long as another may reach into it. A store has waited for each remote load.
    if (SPLITS > 1) cluster_arrive();
    if (CLUSTER > 1) cluster_wait();
  }

  // The cluster's barriers in `finish`, for the threads that do not call it.
  static INLINE void follow() {
    __syncwarp();
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();
    if (SPLITS > 1) cluster_arrive(), cluster_wait();
  }

  INLINE float4 total(const Place& place, int token, int column) {
    float4 sum;
#pragma unroll
    for (int part = 0; part < SPLITS * SLICES; ++part) {
      const float* at = &sums[part % SLICES][token][column];
      const float4 x = SPLITS == 1 ? *reinterpret_cast<const float4*>(at)
                                   : load_from_block(at, part / SLICES * SHARERS + place.sharer());
      sum = part == 0 ? x : float4{sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    return sum;
  }
};

// 128 bytes of each row, from `column` on. Of BLOCKS blocks, APART ranks apart, this one loads part `share`.
template <int BLOCKS, int APART>
INLINE void copy_rows(u8* to, Barrier& done, const TensorMap& map, int column, int row, int rows, int share,
                      int rank, u64 policy) {
  constexpr int RANKS = ((1 << BLOCKS * APART) - 1) / ((1 << APART) - 1);
  if (BLOCKS == 1) {
    copy_box(to, done, map, column, row, policy);
  } else {
    const int first = share * rows;
    copy_box_to_blocks(to + first * ROW_BYTES, done, map, column, row + first,
                       RANKS << (rank - share * APART), policy);
  }
}

INLINE void copy_tokens(u8* to, Barrier& done, const TensorMap& map, int column, const Place& place) {
  copy_rows<TOKEN_SHARERS, WEIGHT_SHARERS>(to, done, map, column, place.token, place.copied,
                                           place.token_share(), place.rank, evict_normally());
}

INLINE void copy_weights(u8* to, Barrier& done, const TensorMap& map, int column, const Place& place,
                         u64 policy) {
  copy_rows<WEIGHT_SHARERS, 1>(to, done, map, column, place.channel, CHANNELS / WEIGHT_SHARERS,
                               place.weight_share(), place.rank, policy);
}

// Weights that few blocks read should not push the tokens and the result out of the cache.
INLINE u64 weight_policy(int m) { return m <= 512 ? evict_first() : evict_normally(); }

// The loading warpgroup hands its registers over, if the others need more than an even share.
template <int NEEDED>
struct Registers {
  static constexpr int EVEN = 512 / (MULTIPLIERS + 1) / 8 * 8, LOADING = MULTIPLIERS > 3 ? 32 : 40;
  static constexpr int MULTIPLYING = (EVEN * (MULTIPLIERS + 1) - LOADING) / MULTIPLIERS / 8 * 8;

  static INLINE void for_loading() {
    if constexpr (NEEDED > EVEN) give_up_registers<LOADING>();
  }
  static INLINE void for_multiplying() {
    if constexpr (NEEDED > EVEN) take_registers<MULTIPLYING>();
  }
};
