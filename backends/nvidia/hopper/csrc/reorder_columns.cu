// E4M3 tokens in the order of prepared 4-bit weights, whose even nibbles make one operand and odd ones
// another. Of each 32 columns, 16p + 8q + 2c + h moves to 16q + 4c + 2h + p.
#include "ptx.cuh"

// A thread writes 16 columns, those of one q.
extern "C" __global__ void reorder(const u8* codes, i64 stride, uint4* out, int m, int k) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = index / (k / 16);
  const u32 block = (index - row * (k / 16)) / 2, q = threadIdx.x % 2;
  pdl_wait();
  pdl_trigger();
  if (row >= m) return;
  const uint2* from = reinterpret_cast<const uint2*>(codes + row * stride) + 4 * block + q;
  const uint2 low = from[0], high = from[2];
  out[index] = {pick_bytes(low.x, high.x, 0x5140), pick_bytes(low.x, high.x, 0x7362),
                pick_bytes(low.y, high.y, 0x5140), pick_bytes(low.y, high.y, 0x7362)};
}
