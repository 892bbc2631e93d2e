// MXFP4's codes as E4M3, by a table of their eight magnitudes.
#pragma once
#include "ptx.cuh"

// The largest code under the largest scale becomes 6 * 2^HEADROOM, and E4M3 ends at 448.
constexpr int HEADROOM = 6;

// Of nibbles 0 to 3, and 4 to 7. They are zeros if they are not `wanted`.
INLINE uint2 as_e4m3(u32 nibbles, uint2 table, bool wanted = true) {
  const u32 magnitudes = nibbles & (wanted ? 0x77777777 : 0), shifted = nibbles << 4;
  return {pick_bytes(table.x, table.y, magnitudes) | pick_bytes(shifted, nibbles, 0x5140) & 0x80808080,
          pick_bytes(table.x, table.y, magnitudes >> 16) | pick_bytes(shifted, nibbles, 0x7362) & 0x80808080};
}
