// The platform on a GPU. All PTX is here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "platform/packet.h"

#define TRTAR_KERNEL(symbol, Args)                                         \
  extern "C" __global__ __launch_bounds__(                                 \
      trtar::kIsProduct<Args> ? TRTAR_PRODUCT_THREADS : TRTAR_MAX_THREADS, \
      trtar::kIsProduct<Args> ? 2 : 1) void symbol(const __grid_constant__ Args args)
#define TRTAR_FN __device__ __forceinline__
#define TRTAR_COLD static __device__ __noinline__
#define TRTAR_UNROLL _Pragma("unroll")
#define TRTAR_NO_UNROLL _Pragma("unroll 1")
#define TRTAR_WORDS(as, p) as(p.words[0]), as(p.words[1]), as(p.words[2]), as(p.words[3])

namespace trtar {

// A poll takes about 0.3 us in the GPU's memory, and from 1.5 us in the host's. A waiting thread
// therefore looks at the clock at least every few milliseconds.
constexpr uint32_t kPollsPerCheck = 256;
constexpr uint32_t kWarpThreads = 32, kFewestThreads = 32;
constexpr uint32_t kLogProductWarps = 3, kProductWarps = 1 << kLogProductWarps;
static_assert(kProductWarps * kWarpThreads == TRTAR_PRODUCT_THREADS);
constexpr uint32_t kProductSharedBytes = TRTAR_PRODUCT_SHARED_BYTES;

TRTAR_FN uint32_t thread() { return threadIdx.x; }
TRTAR_FN uint32_t threads() { return blockDim.x; }
TRTAR_FN uint32_t block() { return blockIdx.x; }
TRTAR_FN uint32_t blocks() { return gridDim.x; }
TRTAR_FN void block_sync() { __syncthreads(); }
TRTAR_FN void warp_sync() { __syncwarp(); }
// A block barrier that says whether `vote` holds on every thread.
TRTAR_FN bool block_all(bool vote) { return __syncthreads_and(vote); }

// The value of the lane whose index differs by `bits`. The whole warp must call it.
TRTAR_FN float shuffle_xor(float value, uint32_t bits) { return __shfl_xor_sync(~0u, value, bits); }

// D += A B for an A of 16 x 16 and a B of 16 x 8. Each pointer is to two words.
template <bool kIsBFloat16>
TRTAR_FN void mma(float (&d)[4], const uint32_t* upper, const uint32_t* lower, const uint32_t* b) {
#define TRTAR_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]))
  if (kIsBFloat16) {
    TRTAR_MMA("bf16");
  } else {
    TRTAR_MMA("f16");
  }
#undef TRTAR_MMA
}

// a b + a c, for both 16-bit elements of the words.
template <typename Pair>
TRTAR_FN uint32_t times_sum(uint32_t a, uint32_t b, uint32_t c) {
  auto pair = [](uint32_t& word) { return reinterpret_cast<Pair&>(word); };
  Pair result = __hfma2(pair(a), pair(b), __hmul2(pair(a), pair(c)));
  return reinterpret_cast<uint32_t&>(result);
}

template <typename T>
TRTAR_FN T& block_shared() {
  __shared__ T value;
  return value;
}

TRTAR_FN uint16_t load_system(const uint16_t* from) {
  uint16_t value;
  asm volatile("ld.relaxed.sys.global.u16 %0, [%1];" : "=h"(value) : "l"(from) : "memory");
  return value;
}

TRTAR_FN uint32_t load_system(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

TRTAR_FN uint64_t load_system(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

TRTAR_FN Packet load_system(const Packet* from) {
  Packet p;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : TRTAR_WORDS("=r", p)
               : "l"(from)
               : "memory");
  return p;
}

TRTAR_FN Pair load_system(const Pair* from) {
  Pair p;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(p.first), "=l"(p.second)
               : "l"(from)
               : "memory");
  return p;
}

// Predicated by hand: left to itself, the compiler branches around each load of a batch.
TRTAR_FN void load_system_if(bool wanted, const Packet* from, Packet& p) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "  @p ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : TRTAR_WORDS("+r", p)
      : "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

TRTAR_FN void store_system(uint16_t* to, uint16_t value) {
  asm volatile("st.relaxed.sys.global.u16 [%0], %1;" ::"l"(to), "h"(value) : "memory");
}

TRTAR_FN void store_system(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

TRTAR_FN void store_system(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

TRTAR_FN void store_system(Packet* to, const Packet& p) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), TRTAR_WORDS("r", p)
               : "memory");
}

TRTAR_FN void store_system_if(bool wanted, Packet* to, const Packet& p) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "  @p st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      TRTAR_WORDS("r", p), "r"(uint32_t{wanted})
      : "memory");
}

// These two are for a peer's tensor, which is touched once, so its lines are the first to evict.
TRTAR_FN void load_streaming_if(bool wanted, const Packet* from, Packet& p) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "  @p ld.relaxed.sys.global.L1::evict_first.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : TRTAR_WORDS("+r", p)
      : "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

TRTAR_FN void store_streaming(Packet* to, const Packet& p) {
  asm volatile("st.relaxed.sys.global.L1::evict_first.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               TRTAR_WORDS("r", p)
               : "memory");
}

TRTAR_FN void store_system(Pair* to, const Pair& p) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(p.first), "l"(p.second)
               : "memory");
}

TRTAR_FN Pair acquire_system(const Pair* from) {
  Pair p;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(p.first), "=l"(p.second)
               : "l"(from)
               : "memory");
  return p;
}

TRTAR_FN uint64_t acquire_system(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

TRTAR_FN void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// A load that L1 may serve, and that is therefore cheap. It sees what earlier kernels wrote, but
// may miss what other blocks of this one write.
TRTAR_FN uint32_t peek_local(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

TRTAR_FN uint64_t fetch_add_local(uint64_t* to, uint64_t amount) {
  uint64_t before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(to), "l"(amount)
               : "memory");
  return before;
}

TRTAR_FN void add_local(uint64_t* to, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(amount) : "memory");
}

// Sets the flag, and returns true to the one caller that found it clear.
TRTAR_FN bool claim_local(uint32_t* flag) { return atomicExch(flag, 1) == 0; }

TRTAR_FN bool replace_local(uint64_t* word, uint64_t expected, uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, value) == expected;
}

// `kStreaming` makes the line the first to leave L2, so that a large tensor passes through without
// evicting the workspace.
template <bool kStreaming>
TRTAR_FN Packet load_tensor(const Packet* from) {
  Packet p;
  if (kStreaming) {
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : TRTAR_WORDS("=r", p)
                 : "l"(from)
                 : "memory");
  } else {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : TRTAR_WORDS("=r", p)
                 : "l"(from)
                 : "memory");
  }
  return p;
}

template <bool kStreaming>
TRTAR_FN void store_tensor(Packet* to, const Packet& p) {
  if (kStreaming) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), TRTAR_WORDS("r", p)
                 : "memory");
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), TRTAR_WORDS("r", p)
                 : "memory");
  }
}

// The shared memory that a product's launch asks for. Copies to it are much slower unless it is
// aligned to a cache line.
TRTAR_FN char* product_shared() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

// Its address, as the instructions below take it. From a pointer, the compiler would work that out
// again in every step.
TRTAR_FN uint32_t product_shared_address() {
  uint32_t address = __cvta_generic_to_shared(product_shared());
  asm volatile("" : "+r"(address));
  return address;
}

// Starts to copy a packet to shared memory, or zeros unless it `exists`. A weight is read once, so
// its lines are the first to leave L2. That keeps the workspace there, and saves up to 2 us a call.
template <bool kIsWeight>
TRTAR_FN void start_copy(bool exists, const void* from, uint32_t to) {
  const uint32_t bytes = exists ? sizeof(Packet) : 0;
  if (kIsWeight) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(bytes), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}

TRTAR_FN void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's latest groups are still on their way.
template <uint32_t kPending>
TRTAR_FN void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Each lane names a packet in shared memory. Word j of lane l is then word l % 4 of the packet that
// lane 8 j + l / 4 has named. The whole warp must call it.
TRTAR_FN Packet load_transposed(uint32_t from) {
  Packet p;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : TRTAR_WORDS("=r", p)
               : "r"(from)
               : "memory");
  return p;
}

// Declares that a warp's 32 consecutive packets will not be read again, so that L2 drops them
// instead of writing them back to DRAM. Their content is undefined afterwards.
TRTAR_FN void discard(Packet* packet) {
  __syncwarp();
  if (thread() % 8 == 0) asm volatile("discard.global.L2 [%0], 128;" ::"l"(packet) : "memory");
}

// Forces the address to be computed here. The compiler would sink that to its first use, behind a
// wait that could have hidden it.
template <typename T>
TRTAR_FN void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Hides the value from the optimiser, which would hoist what is computed from it out of a loop and
// hold a register for that.
TRTAR_FN uint32_t afresh(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

TRTAR_FN uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

TRTAR_FN void relax() {}

// Programmatic dependent launch (PDL) lets a kernel start while its predecessor in the stream still
// runs. This waits until the predecessor has ended and its writes are visible. Code built for GPUs
// before Hopper is never launched that way.
TRTAR_FN void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start early, once every block of this one has triggered or ended.
TRTAR_FN void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TRTAR_FN uint32_t smaller(uint32_t a, uint32_t b) { return min(a, b); }
TRTAR_FN uint32_t larger(uint32_t a, uint32_t b) { return max(a, b); }
// These are within a few units of float32's last place, and take one instruction each.
#define TRTAR_APPROXIMATE(name, instruction)              \
  TRTAR_FN float name(float x) {                          \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
TRTAR_APPROXIMATE(approximate_exp2, "ex2")
TRTAR_APPROXIMATE(approximate_inverse, "rcp")
TRTAR_APPROXIMATE(approximate_inverse_root, "rsqrt")
#undef TRTAR_APPROXIMATE

TRTAR_FN float as_float(uint32_t bits) { return __uint_as_float(bits); }
TRTAR_FN uint32_t as_bits(float value) { return __float_as_uint(value); }

}  // namespace trtar
