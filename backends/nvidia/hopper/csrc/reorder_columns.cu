// E4M3 tokens in the order of prepared 4-bit weights: of each 32 columns, 8j + 2c + h moves to 16h + 4c + j.
#include "ptx.cuh"

// A thread writes 16 columns, those of one h.
extern "C" __global__ void reorder(const u8* codes, i64 stride, uint4* out, int m, int k) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = index / (k / 16);
  const u32 block = (index - row * (k / 16)) / 2, h = threadIdx.x % 2;
  pdl_wait();
  if (row >= m) return;
  const uint4* from = reinterpret_cast<const uint4*>(codes + row * stride) + 2 * block;
  const uint4 a = from[0], b = from[1];
  // Two lanes' columns for two values of j.
  const u32 own = 0x6240 + 0x1111 * h;
  const u32 first[2] = {pick_bytes(a.x, a.z, own), pick_bytes(b.x, b.z, own)};
  const u32 second[2] = {pick_bytes(a.y, a.w, own), pick_bytes(b.y, b.w, own)};
  out[index] = {pick_bytes(first[0], first[1], 0x5410), pick_bytes(first[0], first[1], 0x7632),
                pick_bytes(second[0], second[1], 0x5410), pick_bytes(second[0], second[1], 0x7632)};
}
