// A stand-in for csrc/weight_only.cuh, in plain C++ and for bfloat16 alone. It runs a kernel's own copies and
// decoding, lane by lane, and leaves out the pipeline and the tensor cores.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#define INLINE inline
#define KERNEL extern "C" void
#define __grid_constant__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using bfloat16 = u16;
using Input = bfloat16;
static_assert(BFLOAT && MULTICAST_B == 1);

struct uint2 {
  u32 x, y;
};
struct uint4 {
  u32 x, y, z, w;
};
constexpr uint2 threadIdx{};
constexpr int WARP = 32, ROW_BYTES = 128, CONSUMER_THREADS = 128, FRAGMENTS = 2, BAND_ROWS = 16;
constexpr int WARPGROUPS_K = 1;

enum { none, silu };
constexpr bool PAIRED = ACTIVATION == silu;
constexpr int CHANNELS = PAIRED ? BLOCK_N / 2 : BLOCK_N;

// Counts what would hang a GPU, or make it fault.
extern "C" {
int faults = 0;
}

inline float widen(u16 x) { return std::bit_cast<float>(u32(x) << 16); }
inline u16 narrow(float x) {
  const u32 bits = std::bit_cast<u32>(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline u16 half_of(u32 both, int which) { return both >> 16 * which; }

template <typename Value>
u32 pair_of(Value value) {
  return narrow(value(0)) | u32(narrow(value(1))) << 16;
}
inline u32 times_each(u32 both, u32 factors) {
  return pair_of([&](int at) { return widen(half_of(both, at)) * widen(half_of(factors, at)); });
}
inline u32 times(u32 both, u16 factor) { return times_each(both, factor * 0x10001u); }
inline u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 picked = 0;
  for (int at = 0; at < 4; ++at)
    picked |= u8((u64(high) << 32 | low) >> 8 * (selectors >> 4 * at & 7)) << 8 * at;
  return picked;
}
inline u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
  return where_set & mask | where_clear & ~mask;
}
// The lanes run in turn, and twice over, so that the second round finds what each offered in the first.
inline int running_lane, trades_made;
inline u32 from_lane_of_four(u32 own, int which) {
  static u32 offers[4][WARP];
  u32* offered = offers[trades_made++];
  offered[running_lane] = own;
  return offered[running_lane / 4 * 4 + which];
}
inline bool is_so_in_any_lane(bool own) { return own; }
using std::min;
template <bool PAIRED>
u32 row_of(u32 band, u32 lower) {
  return PAIRED ? lower * CHANNELS + 8 * band : BAND_ROWS * band + 8 * lower;
}
inline u32 decode_e8m0(u16 pair) {
  return pair_of([&](int at) {
    const u8 byte = pair >> 8 * at;
    return byte == 255 ? NAN : std::ldexp(1.0f, byte - 127);
  });
}
inline u32 decode_e4m3(u16 pair, const Input*) {
  return pair_of([&](int at) {
    const int byte = u8(pair >> 8 * at), exponent = byte >> 3 & 15, mantissa = byte & 7;
    const float size = std::ldexp(float(mantissa + (exponent ? 8 : 0)), std::max(exponent, 1) - 10);
    return (byte & 127) == 127 ? NAN : byte & 128 ? -size : size;
  });
}

struct TensorMap {
  const u8* base;
  i64 element_bytes, rows, columns, row_bytes, box_rows, box_columns, swizzled;
};
struct Barrier {
  u64 bytes = 0;
};
struct TileCoord {
  int channel, first_step = 0;
};
struct WarpRole {
  int band, lane, warpgroup_k = 0;
};
struct OuterScale {
  const float* values;
  i64 stride;
  bool divides;

  double at(int index) const { return std::pow(values ? values[index * stride] : 1.0, divides ? -1 : 1); }
};

inline void prefetch_tensor_map(const TensorMap&) {}
inline void pdl_wait() {}
inline void tma_prefetch(const TensorMap& map, int column, int, u64) {
  faults += column * map.element_bytes % 16 != 0;
}

inline void tma_load(void* to, Barrier& done, const TensorMap& map, int column, int row, u64) {
  const i64 width = map.box_columns * map.element_bytes, first = column * map.element_bytes;
  faults += (width | first | map.row_bytes | u64(map.base)) % 16 || u64(to) % (map.swizzled ? 1024 : 128);
  faults += std::max(map.box_rows, map.box_columns) > 256;
  for (i64 down = 0; down < map.box_rows; ++down) {
    for (i64 byte = 0; byte < width; ++byte) {
      const bool inside = row + down < map.rows && first + byte < map.columns * map.element_bytes;
      static_cast<u8*>(to)[down * width + (map.swizzled ? byte ^ down % 8 * 16 : byte)] =
          inside ? map.base[(row + down) * map.row_bytes + first + byte] : 0;
    }
  }
  done.bytes += map.box_rows * width;
}

inline void copy_weights(u8* to, Barrier& done, const TensorMap& map, int column, const TileCoord& tile,
                         u64) {
  tma_load(to, done, map, column, tile.channel, 0);
}

struct StageReader {
  StageReader(const TileCoord&, const WarpRole&) {}
  const auto& next(const auto& staged) { return staged; }
};

template <typename Weights>
struct WeightOnlyGemm {
  using Decoded = float[BLOCK_N][BLOCK_K];

  static constexpr int THREADS = BLOCK_N / BAND_ROWS * WARP;

  static int band_of(const WarpRole& role) { return role.band; }

  static void decode(const Weights& staged, auto& readers, Decoded& values) {
    for (int band = 0; band < BLOCK_N / BAND_ROWS; ++band) {
      const std::remove_reference_t<decltype(readers[0].next(staged))>* views[WARP];
      for (int lane = 0; lane < WARP; ++lane) views[lane] = &readers[band * WARP + lane].next(staged);
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        for (int turn = 0; turn < 2 * WARP; ++turn) {
          const int lane = running_lane = turn % WARP;
          trades_made = 0;
          u32 operands[4][4];
          views[lane]->template read<PAIRED>(band, fragment, lane).decode(operands);
          for (int at = 0; at < 32; ++at) {
            const int quarter = at / 8, operand = at / 2 % 4, half = at % 2;
            const int row = row_of<PAIRED>(band, operand % 2) + lane / 4;
            const int column = 64 * fragment + 16 * quarter + operand / 2 * 8 + lane % 4 * 2 + half;
            values[row][column] = widen(half_of(operands[quarter][operand], half));
          }
        }
      }
    }
  }

  static void prefetch(int, int, int k, int, auto fetch) {
    for (int column = 0; column < k; column += BLOCK_K) fetch(column, TileCoord{}, 0);
  }

  template <typename Reader = StageReader, typename CopyWeights, typename... Arguments>
  static void run(const TensorMap& a, OuterScale a_scale, OuterScale w_scale, const BIAS* bias, OUT* out,
                  int m, int n, int k, int, CopyWeights copy, Arguments... for_reader) {
    alignas(1024) static Weights weights;
    static Decoded values;
    for (int first = 0; first < n; first += CHANNELS) {
      const TileCoord tile{
          std::min(first, (std::max(n - CHANNELS, 0) + Weights::GRAIN - 1) & -Weights::GRAIN)};
      std::vector<double> sums(m * BLOCK_N);
      std::vector<Reader> readers;
      for (int at = 0; at < THREADS; ++at)
        readers.emplace_back(tile, WarpRole{at / WARP, at % WARP}, for_reader...);
      for (int column = 0; column < k; column += BLOCK_K) {
        Barrier full;
        copy(weights, full, column, tile, 0);
        faults += full.bytes != sizeof(Weights);
        decode(weights, readers, values);
        for (int at = 0; at < m * BLOCK_N; ++at) {
          const u16* inputs = reinterpret_cast<const u16*>(a.base + at / BLOCK_N * a.row_bytes) + column;
          for (int along = 0; along < BLOCK_K; ++along)
            sums[at] += double(column + along < k ? widen(inputs[along]) : 0) * values[at % BLOCK_N][along];
        }
      }
      for (int at = 0; at < m * BLOCK_N; ++at) {
        const int token = at / BLOCK_N, channel = tile.channel + at % BLOCK_N;
        if (at % BLOCK_N >= CHANNELS || channel < first || channel >= n) continue;
        const auto result = [&](int half) {
          const double scale = a_scale.at(token) * w_scale.at(half * n + channel) * Weights::FACTOR;
          return widen(
              narrow(sums[at + half * CHANNELS] * scale + (bias ? widen(bias[half * n + channel]) : 0)));
        };
        out[token * n + channel] =
            narrow(PAIRED ? result(0) / (1 + std::exp(-result(0))) * result(1) : result(0));
      }
    }
  }
};
