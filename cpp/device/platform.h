// Everything that differs between a GPU and the host device. All PTX is here.
//
// `*_system` accesses are for memory that a peer or the CPU also touches. `*_local` accesses are
// for words that only this rank's kernels touch, and they alone include read-modify-writes.
#pragma once

#include <cstdint>

namespace trtar {

struct alignas(16) Packet {
  uint32_t words[4];
};

}  // namespace trtar

#ifdef __CUDACC__

#define TRTAR_FN __device__ __forceinline__
#define TRTAR_COLD static __device__ __noinline__
#define TRTAR_UNROLL _Pragma("unroll")
#define TRTAR_NO_UNROLL _Pragma("unroll 1")

namespace trtar {

// About 0.3 ms of polling between two looks at the clock.
constexpr uint32_t kPollsPerCheck = 1024;

TRTAR_FN uint32_t lane() { return threadIdx.x; }
TRTAR_FN uint32_t lanes() { return blockDim.x; }
TRTAR_FN uint32_t block() { return blockIdx.x; }
TRTAR_FN uint32_t blocks() { return gridDim.x; }
TRTAR_FN void block_sync() { __syncthreads(); }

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
               : "=r"(p.words[0]), "=r"(p.words[1]), "=r"(p.words[2]), "=r"(p.words[3])
               : "l"(from)
               : "memory");
  return p;
}

TRTAR_FN void store_system(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

TRTAR_FN void store_system(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

TRTAR_FN void store_system(Packet* to, const Packet& p) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(p.words[0]),
               "r"(p.words[1]), "r"(p.words[2]), "r"(p.words[3])
               : "memory");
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

TRTAR_FN Packet load_tensor(const Packet* from) {
  Packet p;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.words[0]), "=r"(p.words[1]), "=r"(p.words[2]), "=r"(p.words[3])
               : "l"(from)
               : "memory");
  return p;
}

TRTAR_FN void store_tensor(Packet* to, const Packet& p) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(p.words[0]),
               "r"(p.words[1]), "r"(p.words[2]), "r"(p.words[3])
               : "memory");
}

TRTAR_FN uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

TRTAR_FN void relax() {}

// Programmatic dependent launch. Code built for older GPUs is never launched that way.
TRTAR_FN void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TRTAR_FN void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TRTAR_FN float as_float(uint32_t bits) { return __uint_as_float(bits); }
TRTAR_FN uint32_t as_bits(float value) { return __float_as_uint(value); }

}  // namespace trtar

#else

#include <sched.h>

#include <chrono>
#include <cstring>

#include "host/lane.h"

#define TRTAR_FN inline
#define TRTAR_COLD inline
#define TRTAR_UNROLL
#define TRTAR_NO_UNROLL

namespace trtar {

constexpr uint32_t kPollsPerCheck = 16;

inline uint32_t lane() { return host::current.lane; }
inline uint32_t lanes() { return host::current.lanes; }
inline uint32_t block() { return host::current.block; }
inline uint32_t blocks() { return host::current.blocks; }
inline void block_sync() { host::current.state->sync(lanes()); }

template <typename T>
T& block_shared() {
  static_assert(sizeof(T) <= sizeof(host::BlockState::shared));
  return *reinterpret_cast<T*>(host::current.state->shared);
}

// ThreadSanitizer ignores fences, so here the accesses carry the ordering.
template <typename Word>
Word load_system(const Word* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

template <typename Word>
void store_system(Word* to, Word value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline void fence_system() {}

// Word by word, which is all that PTX promises of a vector.
inline Packet load_system(const Packet* from) {
  Packet p;
  for (int i = 0; i < 4; ++i) p.words[i] = load_system(&from->words[i]);
  return p;
}

inline void store_system(Packet* to, const Packet& p) {
  for (int i = 0; i < 4; ++i) store_system(&to->words[i], p.words[i]);
}

inline uint32_t peek_local(const uint32_t* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }

inline uint64_t fetch_add_local(uint64_t* to, uint64_t amount) {
  return __atomic_fetch_add(to, amount, __ATOMIC_RELAXED);
}

inline void add_local(uint64_t* to, uint64_t amount) { fetch_add_local(to, amount); }
inline bool claim_local(uint32_t* flag) { return !__atomic_exchange_n(flag, 1, __ATOMIC_RELAXED); }

inline Packet load_tensor(const Packet* from) { return *from; }
inline void store_tensor(Packet* to, const Packet& p) { *to = p; }

inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// There are far more lanes than cores.
inline void relax() { sched_yield(); }

inline void await_predecessor() {}
inline void admit_successor() {}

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
