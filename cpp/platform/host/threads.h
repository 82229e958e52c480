// Runs a kernel with a CPU thread for each GPU thread, so that any two may race. The threads are
// kept between launches, since starting them costs more than a small call does.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "abi/kernels.h"
#include "platform/host/thread.h"

namespace trtar::host {

class Threads {
 public:
  explicit Threads(uint64_t chaos_seed) : chaotic_(chaos_seed), seeds_(chaos_seed) {}

  ~Threads() {
    {
      std::lock_guard lock(mutex_);
      closing_ = true;
    }
    for (Worker& worker : workers_) {
      worker.wake.notify_one();
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

  void run(trtar_host_kernel kernel, const void* args, uint32_t blocks, uint32_t threads) {
    std::deque<BlockState> states(blocks);
    std::deque<Chaos> chaos;
    while (chaotic_ && chaos.size() < blocks) chaos.emplace_back(seeds_());
    std::unique_lock lock(mutex_);
    grow(blocks * threads);
    kernel_ = kernel;
    args_ = args;
    busy_ = blocks * threads;
    for (uint32_t i = 0; i < busy_; ++i) {
      const uint32_t block = i / threads;
      workers_[i].role = {i % threads, threads,        block,
                          blocks,      &states[block], chaotic_ ? &chaos[block] : nullptr};
      workers_[i].wake.notify_one();
    }
    done_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  struct Worker {
    ThreadContext role{};  // idle while it has no block
    std::condition_variable wake;
    std::thread thread;
  };

  void grow(size_t threads) {
    if (workers_.size() < threads) workers_.resize(threads);
    for (Worker& worker : workers_) {
      if (!worker.thread.joinable())
        worker.thread = std::thread([this, &worker] { serve(worker); });
    }
  }

  void serve(Worker& worker) {
    std::unique_lock lock(mutex_);
    for (;;) {
      worker.wake.wait(lock, [&] { return worker.role.state || closing_; });
      if (closing_) return;
      current = worker.role;
      lock.unlock();
      Chaos* chaos = current.chaos;
      if (chaos) chaos->begin();
      kernel_(args_);
      if (chaos) chaos->flush();
      lock.lock();
      worker.role = {};
      if (--busy_ == 0) done_.notify_one();
    }
  }

  const bool chaotic_;
  std::mt19937_64 seeds_;
  std::mutex mutex_;
  std::condition_variable done_;
  std::deque<Worker> workers_;
  trtar_host_kernel kernel_ = nullptr;
  const void* args_ = nullptr;
  uint32_t busy_ = 0;
  bool closing_ = false;
};

}  // namespace trtar::host
