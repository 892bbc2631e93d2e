// Hopper's instructions, by name. NVRTC comes without CUDA's headers.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct float16 {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};
using float32 = float;

INLINE float widen(float32 x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Unlike a shift, this folds into the instruction that reads the half.
INLINE u16 half_of(u32 both, int which) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(both));
  return halves[which];
}

// Two floats, rounded to the type that the last argument points to.
INLINE u32 narrow(float low, float high, const bfloat16*) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
INLINE u32 narrow(float low, float high, const float16*) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// The warp holds 8 by 8 values of 16 bits, a row in each four lanes.
INLINE u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Two E4M3 codes in the 16-bit type that the last argument points to. Both types hold them exactly.
INLINE u32 decode_e4m3(u16 pair, const float16*) {
  u32 both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(pair));
  return both;
}
INLINE u32 decode_e4m3(u16 pair, const bfloat16* type) {
  const u32 both = decode_e4m3(pair, (float16*)nullptr);
  return narrow(widen(float16{u16(both)}), widen(float16{u16(both >> 16)}), type);
}

// Two E8M0 scales in bfloat16. A byte is the exponent field, but 0 is 2^-127, and 255 is NaN: Inf * 0 + Inf.
INLINE u32 decode_e8m0(u16 pair) {
  u32 both = __byte_perm(pair, 0, 0x4140) << 7;
  asm("max.bf16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %0;" : "+r"(both) : "r"(0x00400040), "r"(0));
  return both;
}

// Shared memory, here and in the other CTAs of the cluster.

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE u32 address_in_cta(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

INLINE float4 load_from_cta(const void* pointer, int rank) {
  float4 x;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "r"(address_in_cta(pointer, rank)));
  return x;
}

// Barriers.

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(this, rank)) : "memory");
  }
  INLINE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  INLINE bool has_passed(u32 parity) {
    u32 passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed;
  }
  INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void named_barrier_sync(int name, int threads) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_publish() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }

// TMA and cp.async. A box that overhangs its tensor is filled with zeros.

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
INLINE u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

INLINE void tma_load(void* to, Barrier& done, const TensorMap& map, int column, int row, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2, {%3, %4}], [%1], %5;" ::"r"(shared_address(to)),
      "r"(shared_address(&done)), "l"(&map), "r"(column), "r"(row), "l"(policy)
      : "memory");
}

INLINE void tma_load_multicast(void* to, Barrier& done, const TensorMap& map, int column, int row, u16 ranks,
                               u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%2, {%3, %4}], [%1], %5, %6;" ::"r"(shared_address(to)),
      "r"(shared_address(&done)), "l"(&map), "r"(column), "r"(row), "h"(ranks), "l"(policy)
      : "memory");
}

INLINE void copy_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void wait_for_floats() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// WGMMA.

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

template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
