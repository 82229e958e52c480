// The frame around every collective: it takes the call's epoch, gives block 0 the header check and
// the other blocks the work, and counts the call as finished.
#pragma once

#include "protocol/call.h"
#include "protocol/headers.h"

namespace trtar {

// What this block adds to the counters. Each worker adds 1, and block 0 the rest of the weight.
TRTAR_FN uint64_t block_weight() { return block() == 0 ? TRTAR_CALL_WEIGHT - (blocks() - 1) : 1; }

// The epoch is right only if one launch's blocks count themselves at a time. Two streams that use
// the communicator at once could interleave theirs, so a second counter checks that. Each worker
// adds the launch's mark to it, and block 0 subtracts all of those, which leaves zero between
// launches. Its low 16 bits count how many marks it holds. If it is not that multiple of this
// launch's mark, another launch's blocks are among them.
TRTAR_FN void take_epoch(const trtar_call_args& args) {
  trtar_control& control = *args.group.own;
  const uint64_t mark = args.mark << 16 | 1;
  const uint64_t counter = fetch_add_local(&control.started, block_weight());
  const uint64_t overlap_check =
      fetch_add_local(&control.overlap_check, block() ? mark : -mark * (blocks() - 1));
  const bool alone = overlap_check == mark * static_cast<int16_t>(overlap_check);
  block_counter() = alone ? counter : counter | kFailedBit;
  if (!alone) announce_fault(args, TRTAR_FAULT_OVERLAP, 1 << args.group.rank);
}

template <typename Algorithm, typename Call, typename... More>
TRTAR_FN void run_block(const trtar_call_args& args, uint64_t counter, const More&... more) {
  Call call(args, counter);
  if (block() == 0) {
    check_headers(call);
  } else {
    Algorithm::work(call, more...);
  }
  block_sync();
  if (thread() == 0) add_local(&call.control.finished, block_weight());
}

template <typename Algorithm, int kRanks, typename... More>
TRTAR_FN void run_call(const trtar_call_args& args, const More&... more) {
  // Under PDL this overlaps with the previous kernel. The next kernel cannot overtake it, because
  // that starts only once every block of this one has triggered or ended, which is after this
  // point.
  if (thread() == 0) take_epoch(args);
  block_sync();
  const uint64_t counter = block_counter();

  if constexpr (Algorithm::kHasOnePass && kRanks != kAnyRanks) {
    if (args.one_pass) return run_block<Algorithm, BasicCall<kRanks, true>>(args, counter, more...);
  }
  run_block<Algorithm, BasicCall<kRanks, false>>(args, counter, more...);
}

// `Args` is `trtar_call_args`, or a struct that holds one as `call`.
template <typename Algorithm, int kRanks, typename Args>
TRTAR_FN void run_collective(const Args& args) {
  if constexpr (std::is_same_v<Args, trtar_call_args>) {
    run_call<Algorithm, kRanks>(args);
  } else {
    run_call<Algorithm, kRanks>(args.call, args);
  }
}

}  // namespace trtar
