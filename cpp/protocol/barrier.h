// A barrier between the same worker block of every rank, which also orders their memory accesses.
//
// Each block counts the barriers that it has reached, across calls, and stores the count in every
// rank's control block. Counts only grow, so none needs resetting. They stay equal between ranks
// because all launch the same grid.
//
// A system fence takes microseconds, so only the threads that signal execute one. Each block has
// its own, since a single fence for the whole grid measured slower on 8 ranks, though faster on 4.
#pragma once

#include "protocol/call.h"

namespace trtar {

template <typename Call>
class Barrier {
 public:
  // Construct it after `call.begin()`, since the previous call may still be counting.
  TRTAR_FN explicit Barrier(Call& call)
      : call_(call), reached_(load_system(&counts(call.control)[call.rank()])) {}

  // Afterwards all the block's threads agree on whether the call is healthy.
  TRTAR_FN void sync() {
    // Computed before the fence, so that nothing but the stores has to follow it.
    uint64_t* theirs[kRanksPerThread] = {};
    each_rank_of_thread([&](uint32_t i, uint32_t rank) {
      theirs[i] = &counts(*call_.args.group.controls[rank])[call_.rank()];
      compute_now(theirs[i]);
    });
    call_.healthy = block_all(call_.healthy);
    ++reached_;
    if (thread() < call_.world_size() && call_.healthy) {
      fence_system();
      each_rank_of_thread([&](uint32_t i, uint32_t) { store_system(theirs[i], reached_); });
      each_rank_of_thread([&](uint32_t, uint32_t rank) {
        call_.wait_for(rank, [&] { return has_arrived(rank); });
      });
    }
    call_.healthy = block_all(call_.healthy);
  }

 private:
  static constexpr uint32_t kRanksPerThread = (Call::kWidth + kFewestThreads - 1) / kFewestThreads;

  template <typename Body>
  TRTAR_FN void each_rank_of_thread(Body body) const {
    TRTAR_UNROLL
    for (uint32_t i = 0, rank = thread(); i < kRanksPerThread; ++i, rank += threads()) {
      if (rank < call_.world_size()) body(i, rank);
    }
  }

  // A peer that has failed no longer waits, and may be overwriting memory that this rank has just
  // read. So its arrival does not count.
  TRTAR_FN bool has_arrived(uint32_t peer) const {
    const bool gave_up = load_system(&call_.control.fault_codes[peer]);
    return (acquire_system(&counts(call_.control)[peer]) >= reached_) & !gave_up;
  }

  TRTAR_FN uint64_t* counts(trtar_control& control) const {
    return control.barriers[call_.worker()];
  }

  Call& call_;
  uint64_t reached_;
};

}  // namespace trtar
