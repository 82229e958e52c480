// The units in which kernels access memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "abi/launch.h"

namespace trtar {

// What one thread moves with one vector access: 16 bytes.
struct alignas(16) Packet {
  uint32_t words[4];
};

using Pair = trtar_pair;

// A product's block has a size and shared memory of its own, and its threads twice the registers.
template <typename Args>
constexpr bool kIsProduct =
    std::is_same_v<Args, trtar_matmul_args> || std::is_same_v<Args, trtar_norm_matmul_args>;

}  // namespace trtar
