// Hopper's instructions, by name. NVRTC comes without CUDA's headers.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32, WARPGROUP = 128;
constexpr int ROW_BYTES = 128;  // of an operand in shared memory

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int larger(int a, int b) { return a < b ? b : a; }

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

// Each nibble of `selectors` picks one of the eight bytes. Its top bit must be 0.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

// The compiler would merge this mask into the next, and so repeat work that two results share.
INLINE u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(where_clear));
  return bits;
}

// The shuffle tells the compiler that a whole warp has the same value.
INLINE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / WARP, 0); }

// True in one lane of a whole warp. Behind a test of the lane's number, each TMA load and each barrier's
// `init` compiles to a loop over the lanes, which is several times as slow.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE u32 from_lane_of_four(u32 own, int which) { return __shfl_sync(~0u, own, which, 4); }
INLINE bool is_so_in_any_lane(bool rare) { return __builtin_expect(__any_sync(~0u, rare), false); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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

// 16 x 8 sums over 16 columns, in the 16-bit type that the last argument points to.
#define MMA_SYNC(Type, NAME)                                                   \
  INLINE void mma_sync(float* sums, const u32* a, const u32* b, const Type*) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));   \
  }
MMA_SYNC(float16, "f16")
MMA_SYNC(bfloat16, "bf16")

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

// Four matrices of 8 rows of 16 bytes. Lane 8i + r points to row r of matrix i, and lane 4r + c holds the
// word c of that row.
INLINE void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}
INLINE void load_matrices(u32 (&words)[4], const void* row) { load_matrices(words, shared_address(row)); }
// The same matrices of 16-bit items, each transposed.
INLINE void load_transposed_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}
INLINE void store_matrices(void* row, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(shared_address(row))
               : "memory");
}

// Where the 16 bytes `chunk` of a row lie, under the swizzle of TMA and WGMMA.
INLINE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Makes this thread's stores visible to TMA and WGMMA.
INLINE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

template <int COUNT>
INLINE void init_each(Barrier (&barriers)[COUNT], int arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) barrier.init(arrivals);
}

// A place in a ring of buffers, and the phase of its barriers.
template <int COUNT>
struct RingState {
  int stage = 0;
  u32 parity = 0;

  INLINE void advance(int by = 1) {
    stage += by;
    if (stage >= COUNT) stage -= COUNT, parity ^= 1;
  }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void named_barrier_sync(int name, int threads) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
INLINE void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
INLINE bool named_barrier_any(int name, int threads, bool own) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(u32(own)));
  return any;
}
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
// Arrives, and shows this thread's stores to shared memory to the cluster. A plain release also waits for
// global memory, but CUDA 12.6 has no other.
INLINE void cluster_publish() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#else
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }

// TMA and cp.async. A box that overhangs its tensor is filled with zeros.

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// L2 policies, as CUTLASS spells them. With the normal one from `createpolicy`, shared rows load slowly.
constexpr u64 EVICT_FIRST = 0x12F0000000000000, EVICT_NORMALLY = 0x1000000000000000;

INLINE void tma_prefetch(const TensorMap& map, int column, int row, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(&map),
               "r"(column), "r"(row), "l"(policy)
               : "memory");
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

// A multiple of 16 bytes, aligned as many.
INLINE void bulk_load(void* to, Barrier& done, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::"r"(
          shared_address(to)),
      "r"(shared_address(&done)), "l"(from), "r"(bytes)
      : "memory");
}

INLINE void tma_store(const TensorMap& map, int column, int row, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(column), "r"(row), "r"(shared_address(from))
      : "memory");
}
// Until all of this thread's stores but the last PENDING have read their shared memory.
template <int PENDING>
INLINE void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// 16 bytes, or as many zeros.
INLINE void copy_chunk(void* to, const void* from, bool is_inside, bool is_wanted = true) {
  asm volatile(
      "{ .reg .pred zeros, wanted; setp.eq.u32 zeros, %2, 0; setp.ne.u32 wanted, %3, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared_address(to)),
      "l"(from), "r"(u32(is_inside)), "r"(u32(is_wanted))
      : "memory");
}
// The same for bytes that are read once, which L2 then drops first.
INLINE void stream_chunk(u32 to, const void* from, bool is_inside) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3; }" ::"r"(to),
      "l"(from), "r"(u32(is_inside)), "l"(EVICT_FIRST)
      : "memory");
}
INLINE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Until all of this thread's commits but the last PENDING have landed.
template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
INLINE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Registers.

// The compiler may not move the making of these operands down, as between the WGMMAs of a group.
template <int COUNT>
INLINE void pin(u32 (&operands)[COUNT][4]) {
#pragma unroll
  for (int at = 0; at < 4 * COUNT; ++at) asm volatile("" : "+r"(operands[at / 4][at % 4]));
}

template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The producer hands its registers over, if the consumers need more than an even share.
template <int CONSUMERS, int NEEDED>
struct Registers {
  static constexpr int EVEN = 512 / (CONSUMERS + 1) / 8 * 8, PRODUCER = CONSUMERS > 3 ? 32 : 40;
  static constexpr int CONSUMER = (EVEN * (CONSUMERS + 1) - PRODUCER) / CONSUMERS / 8 * 8;

  static INLINE void for_producer() {
    if constexpr (NEEDED > EVEN) give_up_registers<PRODUCER>();
  }
  static INLINE void for_consumer() {
    if constexpr (NEEDED > EVEN) take_registers<CONSUMER>();
  }
};
