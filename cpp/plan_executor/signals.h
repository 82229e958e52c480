// How the blocks of an execution plan wait for each other. A block signals how far it has got, and
// others poll that. This one mechanism serves for MSCCL++'s signals, semaphores and barriers, and
// needs no atomic.
//
// A signal's value is a logical clock plus its number. The clock runs on from call to call, so no
// signal needs clearing. Every worker has its own copy of it, and between calls all copies on all
// ranks are equal.
#pragma once

#include "protocol/call.h"

namespace trtar {

template <typename Call>
class Signals {
 public:
  // Construct it after `call.begin()`, since the previous call may still advance the clock.
  TRTAR_FN Signals(Call& call, const trtar_plan_args& args)
      : call_(call), args_(args), clock_(load_system(&call.state.plan_clocks[call.worker()])) {}

  TRTAR_FN void note_data() { wrote_ = true; }

  // Releases all that this block has written, and all that it has acquired from others.
  TRTAR_FN void signal(uint32_t ranks, uint32_t number) {
    publish(ranks, number, wrote_ || waited_);
  }

  // `signal_of(i)` names a signal by its rank, by its block in `space`, and by its number in
  // `index`.
  template <typename SignalOf>
  TRTAR_FN void wait(uint32_t count, SignalOf signal_of) {
    const uint32_t first_block = call_.worker() - call_.worker() % args_.blocks;
    TRTAR_NO_UNROLL
    for (uint32_t i = thread(); i < count; i += threads()) {
      const trtar_plan_operand signal = signal_of(i);
      call_.wait_for(signal.rank, [&] {
        // A peer that has failed no longer waits, and may be overwriting memory that this rank has
        // just read. So its signal does not count.
        const bool gave_up = has_failed(call_.control(), call_.worker(), signal.rank);
        const uint64_t signalled =
            acquire_system(&call_.control().plan_signals[first_block + signal.space][signal.rank]);
        return (signalled > clock_ + signal.index) & !gave_up;
      });
    }
    call_.healthy = block_all(call_.healthy);
    waited_ = true;
  }

  // A barrier of this replica's blocks on all ranks. All of them signal, so each releases only its
  // own writes.
  TRTAR_FN void barrier(uint32_t number) {
    const uint32_t ranks = call_.world_size();
    publish((1 << ranks) - 1, number, wrote_);
    wait(ranks * args_.blocks, [&](uint32_t i) {
      return trtar_plan_operand{uint8_t(i / ranks), uint8_t(i % ranks), uint16_t(number)};
    });
  }

  // A round has the plan's signals, one barrier before them, and two after.
  TRTAR_FN void end_round() { clock_ += args_.signals + 3; }

  // Also sets the clocks of the workers that this grid lacks, since the next call's may have them.
  TRTAR_FN void end_call() const {
    block_sync();
    for (uint32_t i = call_.worker() + thread() * call_.workers(); i < TRTAR_MAX_WORKERS;
         i += threads() * call_.workers()) {
      store_system(&call_.state.plan_clocks[i], clock_);
    }
  }

 private:
  TRTAR_FN void publish(uint32_t ranks, uint32_t number, bool fenced) {
    call_.healthy = block_all(call_.healthy);
    if (thread() == 0 && call_.healthy) {
      if (fenced) fence_system();
      TRTAR_NO_UNROLL
      for (uint32_t rank = 0; ranks >> rank; ++rank) {
        if (ranks >> rank & 1) {
          store_system(&call_.args.group.controls[rank]->plan_signals[call_.worker()][call_.rank()],
                       clock_ + number + 1);
        }
      }
    }
    if (fenced) wrote_ = waited_ = false;
  }

  Call& call_;
  const trtar_plan_args& args_;
  uint64_t clock_;
  bool wrote_ = false, waited_ = false;
};

}  // namespace trtar
