// One step of a product on the tensor cores: 16 rows by 8 tokens, over 32 elements of their depth.
//
// An operand has eight rows, and four lanes hold a row's 32 elements. Any order of those will do if
// both operands share it.
#pragma once

#include <cstring>

#include "protocol/call.h"
#include "protocol/chunk.h"
#include "protocol/sum.h"

namespace trtar {

constexpr uint32_t kMmaRows = 16, kMmaTokens = 8, kStepPackets = 4;

// Which row of an operand a lane holds, and which quarter of that row.
TRTAR_FN uint32_t mma_row(uint32_t lane) { return lane / kStepPackets; }
TRTAR_FN uint32_t mma_quarter(uint32_t lane) { return lane % kStepPackets; }

// Word j of a lane is from the packets that lanes 8 j to 8 j + 7 name, one for each row. Of its
// row's packet, a lane gets the word of its quarter.
template <typename AddressOf>
TRTAR_FN PerLane<Packet> load_matrices(AddressOf address_of) {
  PerLane<Packet> words;
  if constexpr (kLanesPerThread == 1) {
    words[0] = load_transposed(address_of(thread() % kLanes));
  } else {
    for (uint32_t i = 0; i < 4 * kLanes; ++i) {
      const char* packet = product_shared() + address_of(i / 4);
      std::memcpy(&words[i % kLanes].words[i / kLanes], packet + i % 4 * 4, 4);
    }
  }
  return words;
}

using Accumulator = PerLane<float[4]>;

// Calls `body(row, token, sum)` for the sums that this thread holds.
template <typename Body>
TRTAR_FN void each_sum(Accumulator& sums, Body body) {
  each_lane([&](uint32_t lane) {
    unrolled<4>([&](uint32_t i) {
      body(mma_row(lane) + i / 2 * 8, 2 * mma_quarter(lane) + i % 2, sums[lane][i]);
    });
  });
}

// `upper` has rows 0 to 7, and `lower` rows 8 to 15. The whole warp must call it.
template <typename T>
TRTAR_FN void multiply_add(Accumulator& sums, PerLane<Packet>& upper, PerLane<Packet>& lower,
                           PerLane<Packet>& tokens) {
  if constexpr (kLanesPerThread == 1) {
    unrolled<2>([&](uint32_t i) {
      mma<std::is_same_v<T, BFloat16>>(sums[0], upper[0].words + 2 * i, lower[0].words + 2 * i,
                                       tokens[0].words + 2 * i);
    });
  } else {
    float wide[3][kLanes * 8];
    for (uint32_t i = 0; i < 3 * kLanes; ++i) {
      PerLane<Packet>& operand = i < kLanes ? upper : i < 2 * kLanes ? lower : tokens;
      std::memcpy(&wide[i / kLanes][i % kLanes * 8], Widened<T>(operand[i]).values, 32);
    }
    each_sum(sums, [&](uint32_t row, uint32_t token, float& sum) {
      for (uint32_t k = 0; k < 32; ++k)
        sum += wide[row / 8][row % 8 * 32 + k] * wide[2][token * 32 + k];
    });
  }
}

}  // namespace trtar
