// The units in which kernels access memory.
#pragma once

#include <cstdint>

#include "abi/launch.h"

namespace trtar {

// What one thread moves with one vector access: 16 bytes.
struct alignas(16) Packet {
  uint32_t words[4];
};

using Pair = trtar_pair;

}  // namespace trtar
