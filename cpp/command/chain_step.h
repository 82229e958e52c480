// The step between two all-reduces of `trt-allreduce chain`: (sum + salt) mod 31, with a salt that
// differs by layer, rank and element. src/cli/chain/expected.rs predicts the result.
#pragma once

#include "abi/launch.h"
#include "protocol/sum.h"
#include "protocol/tensor.h"

namespace trtar {

// Eight residues add up to at most 240, which bfloat16 holds exactly. Each layer multiplies an
// earlier error by the rank count, and modulo a prime above 8 that never gives zero.
constexpr uint32_t kChainModulus = 31;
constexpr uint32_t kChainColumns = 64;

TRTAR_FN uint32_t chain_salt(uint32_t layer, uint32_t rank, uint32_t column) {
  uint32_t x = ((layer * TRTAR_MAX_RANKS + rank) * kChainColumns + column + 1) * 0x9e3779b1;
  return (x ^ x >> 15) * 0x85ebca6b >> 16;
}

template <typename T>
TRTAR_FN void chain_step(const trtar_step_args& args) {
  const uint64_t bytes = args.count * (4 / T::kPerWord);
  const AnyTensor input(args.input, bytes), output(args.output, bytes);
  for (uint64_t index = block() * threads() + thread(); index * sizeof(Packet) < bytes;
       index += blocks() * threads()) {
    Widened<T> packet(input.load(index));
    TRTAR_UNROLL
    for (int i = 0; i < packet.kCount; ++i) {
      float& value = packet.values[i];
      uint32_t whole = value >= 0 && value <= 256 ? static_cast<uint32_t>(value) : 0;
      uint32_t salt =
          chain_salt(args.layer, args.rank, (index * packet.kCount + i) % kChainColumns);
      // A value that cannot be a sum of residues becomes NaN, which survives all later layers.
      value = whole == value ? (whole + salt) % kChainModulus : as_float(0x7fffffff);
    }
    output.store(index, packet.rounded());
  }
}

// For `chain --baseline`, which times the launches alone.
TRTAR_FN void do_nothing(const trtar_step_args&) {}

}  // namespace trtar
