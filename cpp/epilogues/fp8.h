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

// Stores the first `count` values. With `kWhole` that is all of them, and `to` is aligned for them.
template <bool kWhole, int kCount>
TRTAR_FN void store_fp8(uint8_t* to, const float (&values)[kCount], uint32_t count,
                        const trtar_divisor& scale) {
  std::conditional_t<kCount == 8, uint64_t, uint32_t> bytes = 0;
  TRTAR_UNROLL
  for (int i = kCount - 2; i >= 0; i -= 2) {
    const float2 pair{divided(values[i], scale), divided(values[i + 1], scale)};
    bytes = bytes << 16 | __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  if constexpr (kWhole) {
    *reinterpret_cast<decltype(bytes)*>(to) = bytes;
  } else {
    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < count; ++i, bytes >>= 8) to[i] = bytes;
  }
}

}  // namespace trtar
