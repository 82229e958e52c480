// The element types, and the float32 sum of packets of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "platform/platform.h"

namespace trtar {

// Each type turns a 32-bit word into `kPerWord` floats and back, rounding to nearest even.
struct Float32 {
  static constexpr int kPerWord = 1;
  static TRTAR_FN void widen(uint32_t word, float* to) { to[0] = as_float(word); }
  static TRTAR_FN uint32_t narrow(const float* from) { return as_bits(from[0]); }
};

struct Float16 {
  using Pair = __half2;
  static constexpr int kPerWord = 2;
  static TRTAR_FN void widen(uint32_t word, float* to) {
    to[0] = __half2float(__half_raw{static_cast<uint16_t>(word)});
    to[1] = __half2float(__half_raw{static_cast<uint16_t>(word >> 16)});
  }
  static TRTAR_FN uint32_t narrow(const float* from) {
    __half2_raw pair = __floats2half2_rn(from[0], from[1]);
    return pair.x | uint32_t{pair.y} << 16;
  }
};

struct BFloat16 {
  using Pair = __nv_bfloat162;
  static constexpr int kPerWord = 2;
  static TRTAR_FN void widen(uint32_t word, float* to) {
    to[0] = as_float(word << 16);
    to[1] = as_float(word & 0xffff0000);
  }
  static TRTAR_FN uint32_t narrow(const float* from) {
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(from[0], from[1]);
    return pair.x | uint32_t{pair.y} << 16;
  }
};

// The element of a 16-bit type in the lower half of a word.
template <typename T>
TRTAR_FN float widen(uint32_t word) {
  float values[2];
  T::widen(word, values);
  return values[0];
}

// A packet's elements as floats.
template <typename T>
struct Widened {
  static constexpr int kCount = 4 * T::kPerWord;

  TRTAR_FN explicit Widened(const Packet& packet) {
    TRTAR_UNROLL
    for (int i = 0; i < 4; ++i) T::widen(packet.words[i], &values[i * T::kPerWord]);
  }

  TRTAR_FN void add(const Packet& packet) { add(Widened(packet)); }

  TRTAR_FN void add(const Widened& other) {
    TRTAR_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += other.values[i];
  }

  TRTAR_FN Packet rounded() const {
    Packet packet;
    TRTAR_UNROLL
    for (int i = 0; i < 4; ++i) packet.words[i] = T::narrow(&values[i * T::kPerWord]);
    return packet;
  }

  float values[kCount];
};

// The first `count` terms, added in order. Starting from the first term and not from zero keeps the
// sign of a sum of negative zeros.
template <typename T, int kWidth>
TRTAR_FN Widened<T> wide_sum(const Packet (&terms)[kWidth], uint32_t count = kWidth) {
  Widened<T> total(terms[0]);
  TRTAR_UNROLL
  for (uint32_t term = 1; term < kWidth; ++term) {
    if (term < count) total.add(terms[term]);
  }
  return total;
}

template <typename T, int kWidth>
TRTAR_FN Packet sum(const Packet (&terms)[kWidth], uint32_t count = kWidth) {
  return wide_sum<T>(terms, count).rounded();
}

}  // namespace trtar
