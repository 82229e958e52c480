// Output in FP8 (E4M3), as TensorRT's QuantizeLinear gives it: divided by the scale, saturated at
// 448, and rounded to nearest even.
#pragma once

#include <cuda_fp8.h>

#include <cmath>
#include <type_traits>

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar {

// The product with the inverse is rounded twice, and so would move some values across a tie. Adding
// the remainder's share gives the correctly rounded quotient (Markstein, 1990). The remainder of an
// infinity is NaN, so a value that will saturate goes without.
TRTAR_FN float divided(float x, const trtar_divisor& by) {
  const float dividend = x * by.power_of_two, estimate = dividend * by.inverse;
  const float excess = fmaf(estimate, by.value, -dividend);
  return fabsf(estimate) < 512 ? fmaf(-excess, by.inverse, estimate) : estimate;
}

// Four values as the bytes of a word.
TRTAR_FN uint32_t to_fp8(const float* values, const trtar_divisor& scale) {
  auto pair = [&](int i) -> uint32_t {
    const float2 quotients{divided(values[i], scale), divided(values[i + 1], scale)};
    return __nv_cvt_float2_to_fp8x2(quotients, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

// Stores the first `count` bytes. With `kWhole` that is `kCount`, and `to` is aligned for them.
template <bool kWhole, int kCount>
TRTAR_FN void store_fp8(uint8_t* to, const Packet& packet, uint32_t count) {
  using Bytes = std::conditional_t<kCount == 8, uint64_t, uint32_t>;
  Bytes bytes = static_cast<Bytes>(uint64_t{packet.words[1]} << 32 | packet.words[0]);
  if constexpr (kWhole) {
    *reinterpret_cast<Bytes*>(to) = bytes;
  } else {
    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < count; ++i, bytes >>= 8) to[i] = bytes;
  }
}

}  // namespace trtar
