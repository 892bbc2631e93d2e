// A prepared MXFP4 weight as rows of E4M3, each under one scale. A CTA takes a band of 16 rows.
//
// That is exact while a row's scales span at most 2^SPAN. `inexact` says for each band whether it was not.
#include "e2m1_to_e4m3.cuh"

constexpr int BAND_ROWS = 16, FRAGMENT = 64, SPAN = 14;
// A thread writes 16 columns at a time.
constexpr int A_FRAGMENT = BAND_ROWS * FRAGMENT / 16, AT_ONCE = THREADS / A_FRAGMENT, BATCH = 4;
// A row's scale stays within 2^-64 and 2^64, so that its product with a token's is a normal float32.
constexpr int LEAST_TOP = 127 - 64 + HEADROOM, GREATEST_TOP = 127 + 64 + HEADROOM;

INLINE u32 encode_e4m3(float low, float high) {
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return both;
}

extern "C" __global__ __launch_bounds__(THREADS) void recode(const u32* codes, const u8* scales, u8* out,
                                                             float* row_scales, int* inexact, int k) {
  __shared__ uint2 tables[SPAN + 1];
  __shared__ int tops[BAND_ROWS];
  if (threadIdx.x <= SPAN) {
    const float unit = __int_as_float(127 + HEADROOM - threadIdx.x << 23);
    tables[threadIdx.x] = {encode_e4m3(0, 0.5f * unit) | encode_e4m3(unit, 1.5f * unit) << 16,
                           encode_e4m3(2 * unit, 3 * unit) | encode_e4m3(4 * unit, 6 * unit) << 16};
  }
  if (threadIdx.x < BAND_ROWS) tops[threadIdx.x] = LEAST_TOP;
  __syncthreads();
  pdl_wait();

  // The layout is drawn in layouts.py. `part` numbers a fragment's blocks as its scales lie:
  // [g][half][block].
  const int fragments = k / FRAGMENT, first = threadIdx.x / A_FRAGMENT, part = threadIdx.x % A_FRAGMENT / 2;
  const int row = part / 4 + part / 2 % 2 * 8, upper = threadIdx.x % 2;
  scales += i64(blockIdx.x) * fragments * 32 + part;
  codes += i64(blockIdx.x) * fragments * 128 + part / 4 * 16 + part % 4;
  out += (i64(blockIdx.x) * BAND_ROWS + row) * k + threadIdx.x % 4 * 16;

  int top = 0;
#pragma unroll 8
  for (int fragment = first; fragment < fragments; fragment += AT_ONCE) top = max(top, scales[fragment * 32]);
  atomicMax(tops + row, min(top, GREATEST_TOP));
  __syncthreads();
  top = tops[row];

  bool changed = false;
  for (int start = first; start < fragments; start += BATCH * AT_ONCE) {
    u32 words[BATCH][4], scale[BATCH];
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      const int fragment = min(start + at * AT_ONCE, fragments - 1);
      scale[at] = scales[fragment * 32];
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) words[at][lane] = codes[i64(fragment) * 128 + 4 * lane];
    }
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (start + at * AT_ONCE >= fragments) break;
      // A byte of these has a column in its low nibble, and the eighth after that in its high one.
      const u32 front = pick_bytes(words[at][0], words[at][1], 0x6420 + 0x1111 * upper);
      const u32 back = pick_bytes(words[at][2], words[at][3], 0x6420 + 0x1111 * upper);
      const u32 halvings = top - scale[at];
      changed |= scale[at] == 255 || (halvings > SPAN && (front | back) & 0x77777777);
      const uint2 table = tables[min(halvings, SPAN)], a = as_e4m3(front, table), b = as_e4m3(back, table);
      *reinterpret_cast<uint4*>(out + (start + at * AT_ONCE) * FRAGMENT) = {
          pick_bytes(a.x, a.y, 0x6420), pick_bytes(b.x, b.y, 0x6420), pick_bytes(a.x, a.y, 0x7531),
          pick_bytes(b.x, b.y, 0x7531)};
    }
  }
  changed = __syncthreads_or(changed);
  if (threadIdx.x < BAND_ROWS)
    row_scales[blockIdx.x * BAND_ROWS + threadIdx.x] = __int_as_float(tops[threadIdx.x] - HEADROOM << 23);
  if (threadIdx.x == 0) inexact[blockIdx.x] = changed;
}
