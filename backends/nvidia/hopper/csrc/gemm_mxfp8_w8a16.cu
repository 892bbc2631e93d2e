// bfloat16 activations by MXFP8 weights, whose scales float16 could not hold.
#include "fp8_rows.cuh"
#include "weight_only.cuh"

static_assert(BFLOAT && MULTICAST_B == 1 && !PAIRED);

struct Weights : Fp8Weights {
  static constexpr int REGISTERS = Fp8Weights::REGISTERS + 8;
};
using Gemm = WeightOnlyGemm<Weights>;

// A row has one word of scales for a step, and TMA copies at least four. So they bypass shared memory: the
// four lanes of a row each load and decode those of one step, a round of four steps ahead, and trade them.
class ScaleReader {
  static constexpr int ROUND = 4;

  const u32* scales;
  u32 row_starts[2], step, last_step, loaded[2], decoded[2][FRAGMENTS];
  const Weights* codes;
  u32 turn = ROUND - 1;

  INLINE void load_round() {
#pragma unroll
    for (int row = 0; row < 2; ++row) loaded[row] = scales[row_starts[row] + min(step, last_step)];
    step += ROUND * WARPGROUPS_K;
  }

 public:
  struct Fragment {
    Fp8Weights::Fragment codes;
    u32 rows[2];

    INLINE void decode(u32 (&operands)[4][4]) const {
      codes.decode(operands);
#pragma unroll
      for (int at = 0; at < 16; ++at)
        operands[at / 4][at % 4] = times(operands[at / 4][at % 4], half_of(rows[at % 2], at / 8));
    }
  };

  INLINE ScaleReader(const TileCoord& tile, const WarpRole& role, const u32* scales, int n, int k)
      : scales(scales),
        step(tile.first_step + role.warpgroup_k + role.lane % ROUND * WARPGROUPS_K),
        last_step(u32(k) / BLOCK_K - 1) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int channel = tile.channel + row_of<false>(Gemm::band_of(role), row) + role.lane / 4;
      row_starts[row] = min(channel, n - 1) * (last_step + 1);
    }
    pdl_wait();
    load_round();
  }

  INLINE const ScaleReader& next(const Weights& staged) {
    codes = &staged;
    turn = (turn + 1) % ROUND;
    if (turn == 0) {
#pragma unroll
      for (int at = 0; at < 2 * FRAGMENTS; ++at)
        decoded[at / 2][at % 2] = decode_e8m0(half_of(loaded[at / 2], at % 2));
      load_round();
    }
    return *this;
  }

  template <bool>
  INLINE Fragment read(int band, int fragment, int lane) const {
    return {codes->read(band, fragment, lane),
            {from_lane_of_four(decoded[0][fragment], turn), from_lane_of_four(decoded[1][fragment], turn)}};
  }
};

KERNEL gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const float* a_scale,
            i64 a_scale_stride, int a_divides, const u32* w_scale, const BIAS* bias, OUT* out, int m, int n,
            int k, int tma_rows) {
  if (threadIdx.x == CONSUMER_THREADS) prefetch_tensor_map(w), prefetch_tensor_map(a);
  Gemm::run<ScaleReader>(
      a, {a_scale, a_scale_stride, a_divides != 0}, {}, bias, out, m, n, k, tma_rows,
      [&](Weights& to, Barrier& full, int column, const TileCoord& tile, u64 policy) {
        to.copy(w, w, full, column, tile.channel, policy);
      },
      w_scale, n, k);
}
