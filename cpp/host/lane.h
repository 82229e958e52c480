// What a CPU thread knows of the lane that it plays.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

namespace trtar::host {

struct BlockState {
  void sync(uint32_t lanes) {
    uint64_t everyone = (arrivals.fetch_add(1, std::memory_order_acq_rel) / lanes + 1) * lanes;
    while (arrivals.load(std::memory_order_acquire) < everyone) sched_yield();
  }

  std::atomic<uint64_t> arrivals{0};
  alignas(16) unsigned char shared[256];
};

struct Lane {
  uint32_t lane, lanes, block, blocks;
  BlockState* state;
};

inline thread_local Lane current;

}  // namespace trtar::host
