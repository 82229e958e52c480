// A barrier between the same worker block of every rank, which also orders their memory accesses.
//
// Each block counts the barriers that it has reached, across calls, and stores the count in every
// peer's control block. Counts only grow, so none needs resetting. They stay equal between ranks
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
      : call_(call), reached_(load_system(&call.state.barriers_reached[call.worker()])) {}

  TRTAR_FN void sync() {
    arrive();
    wait();
  }

  // What the block does between this and `wait` overlaps with the fence and the trip.
  TRTAR_FN void arrive() {
    // Computed before the fence, so that nothing but the stores has to follow it.
    uint64_t* theirs[Call::kPeersPerThread] = {};
    call_.each_peer_of_thread([&](uint32_t i, uint32_t peer) {
      theirs[i] = &counts(*call_.args.group.controls[peer])[call_.rank()];
      compute_now(theirs[i]);
    });
    call_.healthy = block_all(call_.healthy);
    ++reached_;
    if (thread() < call_.world_size() && call_.healthy) {
      fence_system();
      call_.each_peer_of_thread([&](uint32_t i, uint32_t) { store_system(theirs[i], reached_); });
      if (thread() == 0) store_system(&call_.state.barriers_reached[worker()], reached_);
    }
  }

  // Afterwards all the block's threads agree on whether the call is healthy.
  TRTAR_FN void wait() {
    call_.each_peer_of_thread(
        [&](uint32_t, uint32_t peer) { call_.wait_for(peer, [&] { return has_arrived(peer); }); });
    call_.healthy = block_all(call_.healthy);
  }

 private:
  // A peer that has failed no longer waits, and may be overwriting memory that this rank has just
  // read. So its arrival does not count.
  TRTAR_FN bool has_arrived(uint32_t peer) const {
    const bool gave_up = has_failed(call_.control(), worker(), peer);
    return (acquire_system(&counts(call_.control())[peer]) >= reached_) & !gave_up;
  }

  // The addresses that follow from it would be held in registers from one barrier to the next.
  TRTAR_FN uint32_t worker() const { return afresh(call_.worker()); }

  TRTAR_FN uint64_t* counts(trtar_control& control) const {
    constexpr uint32_t kLines = TRTAR_MAX_WORKERS / 2;
    return control.barriers[worker() % kLines][worker() / kLines];
  }

  Call& call_;
  uint64_t reached_;
};

}  // namespace trtar
