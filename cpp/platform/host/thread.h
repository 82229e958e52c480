// What a fiber or a CPU thread knows of the GPU thread that it stands in for.
#pragma once

#include <atomic>
#include <cstdint>

#include "abi/launch.h"
#include "platform/host/chaos.h"

namespace trtar::host {

// Lets the others run, since there are far more GPU threads than cores.
void yield();

struct BlockState {
  // A barrier that says whether every thread voted yes.
  bool all(uint32_t threads, bool vote) {
    uint64_t barrier = passed.load(std::memory_order_relaxed);
    if (!vote) vetoed[barrier % 2].store(barrier + 1, std::memory_order_relaxed);
    if (arrivals.fetch_add(1, std::memory_order_acq_rel) % threads == threads - 1) {
      passed.store(barrier + 1, std::memory_order_release);
    }
    while (passed.load(std::memory_order_acquire) == barrier) yield();
    return vetoed[barrier % 2].load(std::memory_order_relaxed) != barrier + 1;
  }

  std::atomic<uint64_t> arrivals{0}, passed{0}, vetoed[2]{};
  alignas(16) unsigned char shared[16 + 128 + 4096];
  // Two warps' share of what the eight of a GPU's block have.
  alignas(16) char product_shared[TRTAR_PRODUCT_SHARED_BYTES / 4];
};

struct ThreadContext {
  uint32_t thread, threads, block, blocks;
  BlockState* state;
  Chaos* chaos;  // or null
};

inline thread_local ThreadContext current;

}  // namespace trtar::host
