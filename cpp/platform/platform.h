// Everything that differs between a GPU and the host device. All PTX is here.
//
// `*_system` accesses are for memory that a peer or the CPU also touches. `*_local` accesses are
// for words that only this rank's kernels touch, and they alone include read-modify-writes.
#pragma once

#include <cstdint>

#include "abi/launch.h"

namespace trtar {

struct alignas(16) Packet {
  uint32_t words[4];
};

using Pair = trtar_pair;

}  // namespace trtar

#ifdef __CUDACC__

#define TRTAR_FN __device__ __forceinline__
#define TRTAR_COLD static __device__ __noinline__
#define TRTAR_UNROLL _Pragma("unroll")
#define TRTAR_NO_UNROLL _Pragma("unroll 1")
#define TRTAR_WORDS(as, p) as(p.words[0]), as(p.words[1]), as(p.words[2]), as(p.words[3])

namespace trtar {

// About 0.3 ms of polling between two looks at the clock.
constexpr uint32_t kPollsPerCheck = 1024;
constexpr uint32_t kWarpThreads = 32, kFewestThreads = 32;

TRTAR_FN uint32_t thread() { return threadIdx.x; }
TRTAR_FN uint32_t threads() { return blockDim.x; }
TRTAR_FN uint32_t block() { return blockIdx.x; }
TRTAR_FN uint32_t blocks() { return gridDim.x; }
TRTAR_FN void block_sync() { __syncthreads(); }
// A block barrier that says whether `vote` holds on every thread.
TRTAR_FN bool block_all(bool vote) { return __syncthreads_and(vote); }

// The value of the thread whose number differs by `bits`. The whole warp calls it.
TRTAR_FN float shuffle_xor(float value, uint32_t bits) { return __shfl_xor_sync(~0u, value, bits); }

template <typename T>
TRTAR_FN T& block_shared() {
  __shared__ T value;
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

// Predicated by hand: left to itself, the compiler branches round each load of a batch.
TRTAR_FN void load_system_if(bool wanted, const Packet* from, Packet& p) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "  @p ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : TRTAR_WORDS("+r", p)
      : "l"(from), "r"(uint32_t{wanted})
      : "memory");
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

// Sees what earlier kernels wrote, and may miss what this one writes. L1 can serve it.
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

// Declares that a warp's row of packets will not be read again, so that L2 drops it rather than
// writing it back. It counts as a store of anything.
TRTAR_FN void discard(Packet* packet) {
  __syncwarp();
  if (thread() % 8 == 0) asm volatile("discard.global.L2 [%0], 128;" ::"l"(packet) : "memory");
}

// Has the value computed here, and not where it is first used.
template <typename T>
TRTAR_FN void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Keeps what is computed from the value from moving out of a loop, where it would hold a register.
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

// Programmatic dependent launch. Code built for older GPUs is never launched that way.
TRTAR_FN void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TRTAR_FN void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TRTAR_FN uint32_t smaller(uint32_t a, uint32_t b) { return min(a, b); }
TRTAR_FN uint32_t larger(uint32_t a, uint32_t b) { return max(a, b); }
TRTAR_FN float as_float(uint32_t bits) { return __uint_as_float(bits); }
TRTAR_FN uint32_t as_bits(float value) { return __float_as_uint(value); }

}  // namespace trtar

#else

#include <sched.h>

#include <chrono>
#include <cstring>

#include "platform/host/thread.h"

#define TRTAR_FN inline
#define TRTAR_COLD inline
#define TRTAR_UNROLL
#define TRTAR_NO_UNROLL

namespace trtar {

constexpr uint32_t kPollsPerCheck = 16;
constexpr uint32_t kWarpThreads = 1, kFewestThreads = 2;

inline uint32_t thread() { return host::current.thread; }
inline uint32_t threads() { return host::current.threads; }
inline uint32_t block() { return host::current.block; }
inline uint32_t blocks() { return host::current.blocks; }
inline bool block_all(bool vote) { return host::current.state->all(threads(), vote); }
inline void block_sync() { block_all(true); }
// Not defined, since a warp here has no other thread.
float shuffle_xor(float value, uint32_t bits);

template <typename T>
T& block_shared() {
  // A kernel shares one word and one struct, which must not overlap.
  constexpr size_t offset = sizeof(T) <= 8 ? 0 : alignof(Packet);
  static_assert(offset + sizeof(T) <= sizeof(host::BlockState::shared));
  return *reinterpret_cast<T*>(host::current.state->shared + offset);
}

// ThreadSanitizer ignores fences, so here the accesses carry the ordering. Under chaos a store is
// held back, and only a fence orders it.
template <typename Word>
Word load_system(const Word* from) {
  if (host::current.chaos) host::current.chaos->before_load(from);
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

template <typename Word>
void store_system(Word* to, Word value) {
  if (host::current.chaos) return host::current.chaos->store(to, value);
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline void fence_system() {
  if (host::current.chaos) host::current.chaos->flush();
}

// Word by word, which is all that PTX promises of a vector.
inline Packet load_system(const Packet* from) {
  Packet p;
  for (int i = 0; i < 4; ++i) p.words[i] = load_system(&from->words[i]);
  return p;
}

inline void load_system_if(bool wanted, const Packet* from, Packet& p) {
  if (wanted) p = load_system(from);
}

inline void store_system(Packet* to, const Packet& p) {
  for (int i = 0; i < 4; ++i) store_system(&to->words[i], p.words[i]);
}

inline Pair load_system(const Pair* from) {
  return {load_system(&from->first), load_system(&from->second)};
}

inline void store_system(Pair* to, const Pair& p) {
  store_system(&to->first, p.first);
  store_system(&to->second, p.second);
}

template <typename T>
T acquire_system(const T* from) {
  return load_system(from);
}

inline uint32_t peek_local(const uint32_t* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }

inline uint64_t fetch_add_local(uint64_t* to, uint64_t amount) {
  return __atomic_fetch_add(to, amount, __ATOMIC_RELAXED);
}

inline void add_local(uint64_t* to, uint64_t amount) { fetch_add_local(to, amount); }
inline bool claim_local(uint32_t* flag) { return !__atomic_exchange_n(flag, 1, __ATOMIC_RELAXED); }

inline bool replace_local(uint64_t* word, uint64_t expected, uint64_t value) {
  return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
}

template <bool kStreaming>
Packet load_tensor(const Packet* from) {
  return *from;
}

template <bool kStreaming>
void store_tensor(Packet* to, const Packet& p) {
  *to = p;
}

inline void discard(Packet* packet) { store_system(packet, Packet{{0xbad, 0xbad, 0xbad, 0xbad}}); }

template <typename T>
void compute_now(T*&) {}
inline uint32_t afresh(uint32_t value) { return value; }

inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// There are far more threads than cores.
inline void relax() {
  if (host::current.chaos) host::current.chaos->relax();
  sched_yield();
}

inline void pdl_wait() {}
inline void pdl_trigger() {}

inline uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

inline float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A GPU's adder gives one NaN only, and so the same bits on every rank.
inline uint32_t as_bits(float value) {
  uint32_t bits = 0x7fffffff;
  if (value == value) std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

}  // namespace trtar

#endif
