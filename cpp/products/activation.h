// The activations, and the kernel that applies one behind a product of many tokens.
#pragma once

#include <cmath>

#include "protocol/call.h"
#include "protocol/sum.h"
#include "protocol/tensor.h"

namespace trtar {

template <uint32_t kCount>
TRTAR_FN void activate(uint32_t activation, float (&values)[kCount]) {
  if (activation == TRTAR_ACTIVATION_IDENTITY) return;
  if (__builtin_expect(activation == TRTAR_ACTIVATION_GELU, 0))
    return unrolled<kCount>(
        [&](uint32_t i) { values[i] *= 0.5f * erfcf(-0.70710678f * values[i]); });
  // SiLU is x sigmoid(x), and GELU's approximation by tanh is x sigmoid(1.596 x + 0.0714 x^3).
  constexpr float kLog2E = 1.44269504f;
  const bool is_silu = activation == TRTAR_ACTIVATION_SILU;
  const float linear = is_silu ? -kLog2E : -kLog2E * 1.59576912f;
  const float cubic = is_silu ? 0 : -kLog2E * 0.07135482f;
  unrolled<kCount>([&](uint32_t i) {
    const float x = values[i];
    values[i] = x * approximate_inverse(1 + approximate_exp2(x * fmaf(cubic * x, x, linear)));
  });
}

// An activation's input is the gate's product if there is a gate, and else the weight's.
template <uint32_t kCount>
TRTAR_FN void activate(uint32_t activation, float (&own)[kCount], float (&gate)[kCount],
                       bool has_gate) {
  unrolled<kCount>([&](uint32_t i) { gate[i] = has_gate ? gate[i] : own[i]; });
  activate(activation, gate);
  unrolled<kCount>([&](uint32_t i) { own[i] = has_gate ? gate[i] * own[i] : gate[i]; });
}

// A block takes a row at a time. The output may be the product itself.
template <typename T>
TRTAR_FN void activate_rows(const trtar_activation_args& args) {
  const uint32_t bytes = 2 * args.width;
  auto row = [&](const void* tensor, uint64_t token) {
    return AnyTensor(static_cast<const char*>(tensor) + token * bytes, bytes);
  };
  pdl_wait();
  pdl_trigger();
  for (uint32_t token = block(); token < args.tokens; token += blocks()) {
    for (uint32_t column = thread(); column * 8 < args.width; column += threads()) {
      Widened<T> own(row(args.product, token).load(column));
      Widened<T> gate(row(args.gate, token).load_if(args.gate, column));
      if (args.bias) own.add(row(args.bias, 0).load(column));
      if (args.gate_bias) gate.add(row(args.gate_bias, 0).load(column));
      activate(args.activation, own.values, gate.values, args.gate);
      row(args.output, token).store(column, own.rounded());
    }
  }
}

}  // namespace trtar
