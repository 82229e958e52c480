// A barrier between the same worker block of every rank, which orders their memory accesses.
//
// Each rank counts the barriers that the block has reached, across calls, and writes the count to
// all. 64 bits never wrap, and a block that sits a call out does so on every rank.
#pragma once

#include "device/call.h"

namespace trtar {

template <typename Call>
class Barrier {
 public:
  // After the call has begun.
  TRTAR_FN explicit Barrier(Call& call)
      : call_(call), reached_(load_system(&counts(call.control)[call.rank()])) {}

  // Afterwards all the block's lanes agree on whether the call is healthy.
  TRTAR_FN void sync() {
    call_.healthy = block_all(call_.healthy);
    ++reached_;
    if (lane() < call_.world_size() && call_.healthy) {
      fence_system();
      auto tell = [&](uint32_t rank) {
        store_system(&counts(*call_.args.group.controls[rank])[call_.rank()], reached_);
      };
      call_.each_peer_of_lane(tell);
      if (lane() == 0) tell(call_.rank());
      call_.each_peer_of_lane(
          [&](uint32_t peer) { call_.wait_for(peer, [&] { return has_arrived(peer); }); });
    }
    call_.healthy = block_all(call_.healthy);
  }

 private:
  // A peer that has given up may be changing memory that this rank has just read.
  TRTAR_FN bool has_arrived(uint32_t peer) const {
    const bool gave_up = load_system(&call_.control.verdicts[peer]);
    return (acquire_system(&counts(call_.control)[peer]) >= reached_) & !gave_up;
  }

  TRTAR_FN uint64_t* counts(trtar_control& control) const {
    return control.barriers[call_.worker()];
  }

  Call& call_;
  uint64_t reached_;
};

}  // namespace trtar
