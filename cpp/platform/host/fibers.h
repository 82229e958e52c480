// Runs a kernel on the calling thread, with a fiber for each GPU thread. A fiber runs until it
// waits at a barrier or polls in vain, so a missing barrier shows at once.
#pragma once

#include <sched.h>
#include <ucontext.h>

#include <deque>
#include <memory>

#include "abi/kernels.h"
#include "platform/host/thread.h"

namespace trtar::host {

class Fibers {
 public:
  void run(trtar_host_kernel kernel, const void* args, uint32_t blocks, uint32_t threads) {
    std::deque<BlockState> states(blocks);
    const uint32_t count = blocks * threads;
    if (fibers_.size() < count) fibers_.resize(count);
    // Every other launch goes backwards, so that no kernel comes to rely on one order.
    backwards_ = !backwards_;
    for (uint32_t i = 0; i < count; ++i) {
      Fiber& fiber = fibers_[backwards_ ? count - 1 - i : i];
      fiber.role = {i % threads, threads, i / threads, blocks, &states[i / threads], nullptr};
      start(fiber);
    }
    kernel_ = kernel, args_ = args, ended_ = 0, active = this;
    for (uint64_t before = 0; ended_ < count;) {
      for (Fiber& fiber : fibers_) resume(fiber);
      // A pass in which no fiber got to a barrier or ended is one of waiting for the peers.
      uint64_t progress = ended_;
      for (const BlockState& state : states) progress += state.arrivals;
      if (std::exchange(before, progress) == progress) sched_yield();
    }
    active = nullptr;
  }

  void suspend() { swapcontext(&running_->context, &scheduler_); }

  // Those that this thread is running, if any.
  static inline thread_local Fibers* active;

 private:
  // A kernel's frames take a few KiB, and the pages that it does not touch cost nothing.
  static constexpr size_t kStackBytes = 256 << 10;

  struct Fiber {
    ThreadContext role{};  // idle while it has no block
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
  };

  void start(Fiber& fiber) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, [] { active->serve(); }, 0);
  }

  void serve() {
    kernel_(args_);
    running_->role = {};
    ++ended_;
  }

  void resume(Fiber& fiber) {
    if (!fiber.role.state) return;
    current = fiber.role, running_ = &fiber;
    swapcontext(&scheduler_, &fiber.context);
  }

  std::deque<Fiber> fibers_;
  ucontext_t scheduler_;
  Fiber* running_ = nullptr;
  trtar_host_kernel kernel_ = nullptr;
  const void* args_ = nullptr;
  uint32_t ended_ = 0;
  bool backwards_ = true;
};

}  // namespace trtar::host
