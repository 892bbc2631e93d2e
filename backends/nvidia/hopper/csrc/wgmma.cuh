// WGMMA, for each width that a kernel names in EACH_WIDTH. Its B operand has that many rows.
//
// An instruction names each of its registers, so EACH_WIDTH(DO) is written by `wgmma_macros` in kernels.py.
// It gives DO a width, the names of the sums, the names of six more operands, and the sums' constraints.
#pragma once
#include "ptx.cuh"

// The part of an operand's descriptor that varies: its address, in 16 bytes.
INLINE u32 descriptor_address(const void* first) { return (shared_address(first) & 0x3FFFF) >> 4; }
// The rest says: rows of 128 bytes in TMA's swizzle, eight to each 1024.
#define DESCRIPTOR(name, address) ".reg .b64 " name "; mov.b64 " name ", {" address ", 0x40000040};"

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that a WGMMA writes its sums late, and would move their readers up.
template <int COUNT>
INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int at = 0; at < COUNT; ++at) asm volatile("" : "+f"(sums[at])::"memory");
}

// Each is sums = a b, plus the old sums if it `adds`. b is a descriptor's address, and so is an `a` that is
// no array. A transposed b has its K down the rows.
template <int WIDTH>
struct Wgmma;

// clang-format off
#define START(ADDS, B) "{ .reg .pred adds; setp.ne.u32 adds, " ADDS ", 0;" DESCRIPTOR("b", B)
#define FROM_REGISTERS(NAME, KIND, TAIL, SUMS, ADDS, B, A0, A1, A2, A3, ...)                                 \
  template <int COUNT>                                                                                       \
  static INLINE void NAME(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 adds = 1) {                    \
    asm volatile(START(ADDS, B) "wgmma.mma_async.sync.aligned." KIND " " SUMS                                \
                 ", {" A0 ", " A1 ", " A2 ", " A3 "}, b, adds, 1, 1" TAIL "; }"                              \
                 : __VA_ARGS__ : "r"(adds), "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));             \
  }
#define FROM_SHARED(NAME, KIND, TAIL, SUMS, ADDS, B, A, UNUSED1, UNUSED2, UNUSED3, ...)                      \
  template <int COUNT>                                                                                       \
  static INLINE void NAME(float (&sums)[COUNT], u32 a, u32 b, u32 adds = 1) {                                \
    asm volatile(START(ADDS, B) DESCRIPTOR("a", A) "wgmma.mma_async.sync.aligned." KIND " " SUMS             \
                 ", a, b, adds, 1, 1" TAIL "; }"                                                             \
                 : __VA_ARGS__ : "r"(adds), "r"(b), "r"(a));                                                 \
  }
#define SPECIALIZE(N, ...)                                                                                   \
  template <>                                                                                                \
  struct Wgmma<N> {                                                                                          \
    FROM_REGISTERS(e4m3, "m64n" #N "k32.f32.e4m3.e4m3", "", __VA_ARGS__)                                     \
    FROM_SHARED(e4m3, "m64n" #N "k32.f32.e4m3.e4m3", "", __VA_ARGS__)                                        \
    FROM_REGISTERS(f16, "m64n" #N "k16.f32.f16.f16", ", 0", __VA_ARGS__)                                     \
    FROM_SHARED(f16, "m64n" #N "k16.f32.f16.f16", ", 0, 0", __VA_ARGS__)                                     \
    FROM_REGISTERS(bf16, "m64n" #N "k16.f32.bf16.bf16", ", 0", __VA_ARGS__)                                  \
    FROM_REGISTERS(bf16_transposed, "m64n" #N "k16.f32.bf16.bf16", ", 1", __VA_ARGS__)                       \
  };
// clang-format on
EACH_WIDTH(SPECIALIZE)
