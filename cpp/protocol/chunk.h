// A chunk is the 32 packets that a warp holds at once, one in each lane. On the host device, one
// thread does the work of all 32 lanes, so that both devices add in the same order.
#pragma once

#include "platform/platform.h"

namespace trtar {

constexpr uint32_t kLanes = TRTAR_CHUNK_PACKETS, kLanesPerThread = kLanes / kWarpThreads;

TRTAR_FN uint32_t warp() { return afresh(thread()) / kWarpThreads; }
TRTAR_FN uint32_t warps() { return afresh(threads()) / kWarpThreads; }
TRTAR_FN bool leads_warp() { return thread() % kWarpThreads == 0; }

template <typename Body>
TRTAR_FN void each_lane(Body body) {
  for (uint32_t i = 0; i < kLanesPerThread; ++i) body(afresh(thread()) % kWarpThreads + i);
}

// A value for each lane that this thread stands for: one on a GPU, and 32 on the host device.
template <typename T>
struct PerLane {
  TRTAR_FN T& operator[](uint32_t lane) { return values[lane % kLanesPerThread]; }
  T values[kLanesPerThread];
};

// Adds up `term(lane)` over the warp, in a tree. Every lane gets the sum.
template <typename Term>
TRTAR_FN float sum_over_lanes(Term term) {
  PerLane<float> sums;
  each_lane([&](uint32_t lane) { sums[lane] = term(lane); });
  TRTAR_UNROLL
  for (uint32_t half = kLanes / 2; half > 0; half /= 2) {
    if constexpr (kLanesPerThread == 1) {
      sums[0] += shuffle_xor(sums[0], half);
    } else {
      for (uint32_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
  }
  return sums[0];
}

}  // namespace trtar
