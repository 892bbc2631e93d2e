// What the GEMM kernels share: a CTA's tile, its shared-memory pipeline and its epilogue.
//
// A CTA computes BLOCK_M tokens by BLOCK_N channels, BLOCK_K columns a step. One producer warpgroup fills the
// pipeline by TMA, and WARPGROUPS_M x WARPGROUPS_N x WARPGROUPS_K consumers issue WGMMA; those along K take
// the steps in turn. In a cluster, SPLIT_K CTAs each sum a part of K. MULTICAST_A CTAs have the same tokens
// and MULTICAST_B the same weights; each loads a part and multicasts it to all. A PERSISTENT CTA takes one
// tile after another, and its pipeline runs on from each into the next. Only such a CTA can end in a gated
// ACTIVATION. `n` then counts the results, and the weight has twice as many rows.
#pragma once
#include "activations.cuh"
#include "outer_scale.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = WARPGROUPS_M * WARPGROUPS_N * WARPGROUPS_K,
              CONSUMER_THREADS = CONSUMERS * WARPGROUP;
constexpr int MULTICAST_CTAS = MULTICAST_A * MULTICAST_B, CLUSTER = SPLIT_K * MULTICAST_CTAS;

#define KERNEL \
  extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1) void

// TMA takes several times as long over rows outside a tensor, so a CTA avoids them. The tokens are divided
// evenly, `tma_rows` to each CTA's load, and the last channels move back by a multiple of `grain`.
struct TileCoord {
  int rank, token, tokens, tma_rows, channel, first_own_channel, first_step, steps, tiles_left;

  // Clusters go down a band of tokens and then across, so those that run together read the same data.
  INLINE TileCoord(int m, int n, int k, int tma_rows, int grain, int turn = 0) : tma_rows(tma_rows) {
    constexpr u32 HEIGHT = BLOCK_M * MULTICAST_B, BAND = 2048 / HEIGHT;
    const u32 clusters_m = (m - 1) / HEIGHT + 1, clusters_n = u32(n - 1) / (CHANNELS * MULTICAST_A) + 1;
    const u32 clusters = gridDim.x / CLUSTER, cluster = turn * clusters + blockIdx.x / CLUSTER;
    const u32 top = clusters_m <= BAND ? 0 : cluster / (BAND * clusters_n) * BAND;
    const u32 within = cluster - top * clusters_n, height = min(clusters_m - top, BAND),
              all_steps = (k - 1) / BLOCK_K + 1;
    tiles_left = PERSISTENT ? (clusters_m * clusters_n - 1 - cluster) / clusters : 0;
    rank = blockIdx.x % CLUSTER;
    const u32 across = height == 1 ? within : within / height;
    token = ((top + within - across * height) * MULTICAST_B + multicast_b_rank()) * tma_rows * MULTICAST_A;
    tokens = min(tma_rows * MULTICAST_A, m - token);
    first_own_channel = (across * MULTICAST_A + multicast_a_rank()) * CHANNELS;
    channel = min(first_own_channel, (max(n - CHANNELS, 0) + grain - 1) & -grain);
    first_step = split() * all_steps / SPLIT_K;
    steps = (split() + 1) * all_steps / SPLIT_K - first_step;
  }
  INLINE int token_bytes() const { return tma_rows * MULTICAST_A * ROW_BYTES; }
  INLINE int multicast_b_rank() const { return rank % MULTICAST_B; }
  INLINE int multicast_a_rank() const { return rank / MULTICAST_B % MULTICAST_A; }
  INLINE int multicast_rank() const { return rank % MULTICAST_CTAS; }
  INLINE int split() const { return rank / MULTICAST_CTAS; }
};

template <typename Work>
INLINE void each_tile(int m, int n, int k, int tma_rows, int grain, Work work) {
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const TileCoord tile(m, n, k, tma_rows, grain, turn);
    work(tile, turn);
    if (tile.tiles_left == 0) break;
  }
}

// Which part of the tile a consumer thread works on.
struct WarpRole {
  int warpgroup_k, warpgroup_m, warpgroup_n, warp, lane;

  INLINE WarpRole() {
    const u32 warps_before = warp_index(), group = warps_before / 4;
    warpgroup_k = group % WARPGROUPS_K;
    warpgroup_m = group / WARPGROUPS_K % WARPGROUPS_M;
    warpgroup_n = group / (WARPGROUPS_K * WARPGROUPS_M);
    warp = warps_before % 4;
    lane = threadIdx.x % WARP;
  }
  INLINE bool is_consumer() const { return warpgroup_n < WARPGROUPS_N; }
};

// PADDING keeps the threads that write a row of sums in different banks.
// RELEASING_LANES of each warp report that it is done with a stage.
// The kernel has the RESERVED bytes before the Cta for itself.
template <typename Stage, int PADDING, int RELEASING_LANES = 1, int RESERVED = 0>
struct Cta {
  static constexpr int ROOM = (SHARED_BYTES - RESERVED - 4 * (BLOCK_M + 2 * BLOCK_N) - 512) / sizeof(Stage);
  // With few tokens, a longer pipeline lets some CTAs run ahead and starve the others.
  static constexpr int WANTED = BLOCK_M > 32 ? ROOM : larger(112 * 1024 / sizeof(Stage), 6);
  // A stage stays with one warpgroup along K, which could otherwise take an old phase of its barrier for the
  // next. Where the weights set the pace, six stages are faster than seven.
  static constexpr int DEEPEST = smaller(ROOM, WANTED);
  static constexpr int MULTIPLE = larger(WARPGROUPS_K, BLOCK_M <= 64 && DEEPEST > 6 ? 2 : 1);
  static constexpr int STAGES = DEEPEST / MULTIPLE * MULTIPLE;
  static constexpr int SCALE_THREADS = 2 * WARP;
  enum { STAGES_ARE_FREE = 1, SUMS_ARE_WRITTEN };

  union {
    Stage stages[STAGES];
    float sums[WARPGROUPS_K][BLOCK_M][BLOCK_N + PADDING];
  };
  float channel_scales[BLOCK_N], bias[BLOCK_N], token_scales[BLOCK_M];
  Barrier full[STAGES], empty[STAGES], outer_full, outer_empty;

  using PipelineState = RingState<STAGES>;

  static INLINE Cta& start(int producer_threads) {
    static_assert(RESERVED + sizeof(Cta) <= SHARED_BYTES && STAGES >= 2 * WARPGROUPS_K);
    extern __shared__ __align__(1024) u8 memory[];
    Cta& cta = *reinterpret_cast<Cta*>(memory + RESERVED);
    if (warp_index() == 0 && elect_one()) {
      init_each(cta.full, producer_threads);
      init_each(cta.empty, 4 * WARPGROUPS_M * WARPGROUPS_N * (RELEASING_LANES + MULTICAST_CTAS - 1));
      cta.outer_full.init(SCALE_THREADS), cta.outer_empty.init(CONSUMER_THREADS);
      publish_barriers();
    }
    __syncthreads();
    if (MULTICAST_CTAS > 1) cluster_arrive(), cluster_wait();
    return cta;
  }

  // Call `load(stage, its barrier, step)` for each step, as soon as that stage is free. A barrier counts as
  // past the phase before its first, so the first round waits for nothing.
  template <typename Load>
  INLINE void fill(const TileCoord& tile, PipelineState& state, Load load) {
#pragma unroll 1
    for (int done = 0; done < tile.steps; ++done, state.advance(1)) {
      if (PERSISTENT || done >= STAGES) empty[state.stage].wait(state.parity ^ 1);
      load(stages[state.stage], full[state.stage], tile.first_step + done);
    }
  }

  // A release that no producer waits for could reach a CTA that has exited. The cap on the tiles only
  // keeps the count in 32 bits.
  INLINE void release(int stage, int done, const TileCoord& tile, const WarpRole& role) {
    if (MULTICAST_CTAS > 1 && done + STAGES >= tile.steps * (1 + smaller(tile.tiles_left, STAGES))) return;
    __syncwarp();
    if (RELEASING_LANES == WARP || role.lane == 0) empty[stage].arrive();
    if (role.lane < MULTICAST_CTAS && role.lane != tile.multicast_rank())
      empty[stage].arrive_in_cta(tile.split() * MULTICAST_CTAS + role.lane);
  }

  // The last two producer warps run this, so that the epilogue waits for no load.
  INLINE void load_outer(const TileCoord& tile, int turn, OuterScale a, OuterScale w, float factor,
                         const BIAS* b, int m, int n) {
    if (turn > 0) outer_empty.wait((turn - 1) % 2);
    pdl_wait();
#pragma unroll 1
    for (int at = threadIdx.x % SCALE_THREADS; at < BLOCK_N; at += SCALE_THREADS) {
      const bool is_up = PAIRED && at >= CHANNELS;
      const int channel = min(tile.channel + at - is_up * CHANNELS, n - 1) + is_up * n;
      channel_scales[at] = w.at(channel) * factor;
      bias[at] = b ? widen(b[channel]) : -0.0f;
    }
#pragma unroll 1
    for (int at = threadIdx.x % SCALE_THREADS; at < BLOCK_M; at += SCALE_THREADS)
      token_scales[at] = a.at(min(tile.token + at, m - 1));
    outer_full.arrive();
  }

  // Let `write` put a thread's sums where the stages were. Then add the parts of K in a fixed order, scale,
  // add the bias and round once. Each split does that for its share of the tile.
  template <typename Write>
  INLINE void epilogue(const TileCoord& tile, OUT* out, int n, Write write) {
    named_barrier_sync(STAGES_ARE_FREE, CONSUMER_THREADS);
    write();
    outer_full.wait(0);
    if (SPLIT_K > 1) {
      cluster_publish(), cluster_wait();
    } else {
      if (MULTICAST_CTAS > 1) cluster_arrive();
      named_barrier_sync(SUMS_ARE_WRITTEN, CONSUMER_THREADS);
    }
    // A thread keeps its four channels, and takes every STRIDE-th token.
    constexpr int QUADS = BLOCK_N / 4, LINES = CONSUMER_THREADS / QUADS, STRIDE = LINES * SPLIT_K;
    constexpr int TURNS = (BLOCK_M - 1) / STRIDE + 1, MOST = smaller(16 / (SPLIT_K * WARPGROUPS_K), 8);
    constexpr int ROUNDS = (TURNS - 1) / MOST + 1, AT_ONCE = (TURNS - 1) / ROUNDS + 1;
    const int column = threadIdx.x % QUADS * 4, line = threadIdx.x / QUADS;
    const int channel = tile.channel + column;
    const int tokens = line < LINES && channel >= tile.first_own_channel && channel < n ? tile.tokens : 0;
    const float4 scale = *reinterpret_cast<float4*>(channel_scales + column);
    const float4 offset = *reinterpret_cast<float4*>(bias + column);
#pragma unroll 1
    for (int first = tile.split() * LINES + line; first < tokens; first += AT_ONCE * STRIDE) {
      // Past the end, a turn repeats the first. Skipping it would keep the loads from going out together.
      auto token_of = [&](int turn) {
        return first + turn * STRIDE < tokens ? first + turn * STRIDE : first;
      };
      float4 totals[AT_ONCE];
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn) totals[turn] = total(tile, token_of(turn), column);
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn) {
        const float4 x = totals[turn];
        const float own = token_scales[token_of(turn)];
        const u32 low = narrow(x.x * own * scale.x + offset.x, x.y * own * scale.y + offset.y, out);
        const u32 high = narrow(x.z * own * scale.z + offset.z, x.w * own * scale.w + offset.w, out);
        *reinterpret_cast<uint2*>(out + i64(tile.token + token_of(turn)) * n + channel) = {low, high};
      }
    }
    // A CTA must stay for as long as another may reach into it. A store has waited for each remote load.
    if (SPLIT_K > 1) cluster_arrive();
    if (CLUSTER > 1) cluster_wait();
  }

  // The cluster's barriers in `epilogue`, for the threads that do not call it.
  static INLINE void follow() {
    __syncwarp();
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();
    if (SPLIT_K > 1) cluster_arrive(), cluster_wait();
  }

  INLINE float4 total(const TileCoord& tile, int token, int column) {
    float4 sum;
#pragma unroll
    for (int part = 0; part < SPLIT_K * WARPGROUPS_K; ++part) {
      const float* at = &sums[part % WARPGROUPS_K][token][column];
      const float4 x = SPLIT_K == 1
                           ? *reinterpret_cast<const float4*>(at)
                           : load_from_cta(at, part / WARPGROUPS_K * MULTICAST_CTAS + tile.multicast_rank());
      sum = part == 0 ? x : float4{sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    return sum;
  }
};

// 128 bytes of each row, from `column` on. Of CTAS CTAs, APART ranks apart, this one loads part `share`.
template <int CTAS, int APART>
INLINE void copy_rows(u8* to, Barrier& done, const TensorMap& map, int column, int row, int rows, int share,
                      int rank, u64 policy) {
  constexpr int RANKS = ((1 << CTAS * APART) - 1) / ((1 << APART) - 1);
  if (CTAS == 1) {
    tma_load(to, done, map, column, row, policy);
  } else {
    const int first = share * rows;
    tma_load_multicast(to + first * ROW_BYTES, done, map, column, row + first,
                       RANKS << (rank - share * APART), policy);
  }
}

INLINE void copy_tokens(u8* to, Barrier& done, const TensorMap& map, int column, const TileCoord& tile) {
  copy_rows<MULTICAST_A, MULTICAST_B>(to, done, map, column, tile.token, tile.tma_rows,
                                      tile.multicast_a_rank(), tile.rank, EVICT_NORMALLY);
}

INLINE void copy_weights(u8* to, Barrier& done, const TensorMap& map, int column, const TileCoord& tile,
                         u64 policy) {
  copy_rows<MULTICAST_B, 1>(to, done, map, column, tile.channel, BLOCK_N / MULTICAST_B,
                            tile.multicast_b_rank(), tile.rank, policy);
}

// Weights that few blocks read should not push the tokens and the result out of the cache.
INLINE u64 weight_policy(int m) { return m <= 512 ? EVICT_FIRST : EVICT_NORMALLY; }

// Calls `prefetch(column)` for a short tile's first weights, while the kernel before is still making the
// input. L2 stays coherent, so this is safe before `pdl_wait`. More bytes would hold that kernel up.
template <int BYTES_A_STEP, typename Prefetch>
INLINE void prefetch_first_steps(const TileCoord& tile, Prefetch prefetch) {
  constexpr int STEPS = BLOCK_M > 64 ? 0 : smaller(56 * 1024 / BYTES_A_STEP, 8);
#pragma unroll 1
  for (int done = 0; done < min(STEPS, tile.steps); ++done) prefetch((tile.first_step + done) * BLOCK_K);
}
