// Which tiles a CTA of the grouped GEMM takes.
//
// `lines` has each group's expert, first row and row count, as schedule.py writes them. A group's rows are
// divided evenly into tiles. The tiles are numbered group by group, and the CTAs take them in turn.
#pragma once
#include "ptx.cuh"

struct GroupTile {
  int expert, first_row, tokens, channel, first_own_channel;
};

// A whole warp runs this. It holds 32 groups at a time, one in each lane. A tile has CHANNELS results a row.
template <int CHANNELS>
class Schedule {
  static constexpr int LINE = 4;
  const int* lines;
  int groups, n, first_group = 0, tile = blockIdx.x;
  int count, tiles_through;  // of this lane's group: its rows, and the tiles of the 32 up to its end

  INLINE u32 tiles_of(u32 rows) const { return (rows + BLOCK_M - 1) / BLOCK_M * (u32(n - 1) / CHANNELS + 1); }

  INLINE void load() {
    const int lane = threadIdx.x % WARP;
    count = first_group + lane < groups ? lines[(first_group + lane) * LINE + 2] : 0;
    tiles_through = tiles_of(count);
#pragma unroll
    for (int apart = 1; apart < WARP; apart *= 2) {
      const int before = __shfl_up_sync(~0u, tiles_through, apart);
      if (lane >= apart) tiles_through += before;
    }
  }

 public:
  INLINE Schedule(const int* lines, int groups, int n) : lines(lines), groups(groups), n(n) { load(); }

  // False when this CTA has no tile left.
  INLINE bool next(GroupTile& found) {
    u32 reaching;
    while (!(reaching = __ballot_sync(~0u, tile < tiles_through))) {
      tile -= __shfl_sync(~0u, tiles_through, WARP - 1);
      first_group += WARP;
      if (first_group >= groups) return false;
      load();
    }
    const int lane = __ffs(reaching) - 1;
    const u32 rows = __shfl_sync(~0u, count, lane), down = (rows - 1) / BLOCK_M + 1;
    const u32 within = tile - (__shfl_sync(~0u, tiles_through, lane) - tiles_of(rows));
    const u32 size = ((rows - 1) / down / WIDTH_STEP + 1) * WIDTH_STEP, above = within % down * size;
    const int* line = lines + (first_group + lane) * LINE;
    found.expert = line[0];
    found.first_row = line[1] + above;
    found.tokens = min(size, rows - above);
    // The last channels move back, so that no other expert's weights are read.
    found.first_own_channel = within / down * CHANNELS;
    found.channel = min(found.first_own_channel, max(n - CHANNELS, 0));
    tile += gridDim.x;
    return true;
  }
};
