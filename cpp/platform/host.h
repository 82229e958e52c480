// The platform on the host device, where a fiber or a CPU thread stands in for each GPU thread.
#pragma once

#include <chrono>
#include <cmath>
#include <cstring>

#include "platform/host/thread.h"
#include "platform/packet.h"

#define TRTAR_KERNEL(symbol, Args) static void symbol(const Args& args)
#define TRTAR_FN inline
#define TRTAR_COLD inline
#define TRTAR_UNROLL
#define TRTAR_NO_UNROLL

namespace trtar {

constexpr uint32_t kPollsPerCheck = 16;
constexpr uint32_t kWarpThreads = 1, kFewestThreads = 2;
constexpr uint32_t kLogProductWarps = 1, kProductWarps = 1 << kLogProductWarps;
constexpr uint32_t kProductSharedBytes = sizeof(host::BlockState::product_shared);

inline uint32_t thread() { return host::current.thread; }
inline uint32_t threads() { return host::current.threads; }
inline uint32_t block() { return host::current.block; }
inline uint32_t blocks() { return host::current.blocks; }
inline bool block_all(bool vote) { return host::current.state->all(threads(), vote); }
inline void block_sync() { block_all(true); }
inline void warp_sync() {}
// Declared only: a host warp is one thread, so nothing calls these.
float shuffle_xor(float value, uint32_t bits);
Packet load_transposed(uint32_t from);
template <bool kIsBFloat16>
void mma(float (&d)[4], const uint32_t* upper, const uint32_t* lower, const uint32_t* b);

template <typename Pair>
uint32_t times_sum(uint32_t a, uint32_t b, uint32_t c);

template <typename T>
T& block_shared() {
  // A kernel shares at most its counters, its peers' addresses and one larger struct, so their
  // sizes tell them apart.
  constexpr size_t offset = sizeof(T) <= 16 ? 0 : sizeof(T) <= 128 ? 16 : 16 + 128;
  static_assert(offset + sizeof(T) <= sizeof(host::BlockState::shared));
  return *reinterpret_cast<T*>(host::current.state->shared + offset);
}

// ThreadSanitizer ignores standalone fences, so here the accesses themselves acquire and release.
// That would hide a missing fence, which chaos finds instead: it holds each store back until a
// fence.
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

// PTX makes a vector access atomic only for each element, so this goes word by word.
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

inline void store_system_if(bool wanted, Packet* to, const Packet& p) {
  if (wanted) store_system(to, p);
}

inline void load_streaming_if(bool wanted, const Packet* from, Packet& p) {
  load_system_if(wanted, from, p);
}

inline void store_streaming(Packet* to, const Packet& p) { store_system(to, p); }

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

inline char* product_shared() { return host::current.state->product_shared; }
inline uint32_t product_shared_address() { return 0; }

template <bool kIsWeight>
void start_copy(bool exists, const void* from, uint32_t to) {
  const Packet packet = exists ? *static_cast<const Packet*>(from) : Packet{};
  std::memcpy(product_shared() + to, &packet, sizeof packet);
}

inline void end_group_of_copies() {}
template <uint32_t kPending>
void await_copies() {}

inline void discard(Packet* packet) { store_system(packet, Packet{{0xbad, 0xbad, 0xbad, 0xbad}}); }

template <typename T>
void compute_now(T*&) {}
inline uint32_t afresh(uint32_t value) { return value; }

inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void relax() {
  if (host::current.chaos) host::current.chaos->relax();
  host::yield();
}

inline void pdl_wait() {}
inline void pdl_trigger() {}

inline uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

inline float approximate_exp2(float x) { return std::exp2(x); }
inline float approximate_inverse(float x) { return 1 / x; }
inline float approximate_inverse_root(float x) { return 1 / std::sqrt(x); }

inline float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A GPU's adder gives one canonical NaN, and a CPU's keeps payloads. Mapping all to the GPU's keeps
// the bits the same on both.
inline uint32_t as_bits(float value) {
  uint32_t bits = 0x7fffffff;
  if (value == value) std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

}  // namespace trtar
