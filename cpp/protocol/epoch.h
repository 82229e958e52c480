// How a block learns the number of its call, and that no other call uses the communicator.
#pragma once

#include "abi/launch.h"
#include "platform/platform.h"
#include "protocol/fault.h"

namespace trtar {

// What this block adds to the counters. Each worker adds 1, and the header block the rest.
TRTAR_FN uint32_t block_weight(bool checks_headers) {
  return checks_headers ? TRTAR_CALL_WEIGHT - (blocks() - 1) : 1;
}

// The epoch is right only if one launch's blocks count themselves at a time. Two streams that use
// the communicator at once could interleave theirs, so a second counter checks that. Each worker
// adds the launch's mark to it, and the header block subtracts all of those, which leaves zero
// between launches. Its low 16 bits count how many marks it holds. If it is not that multiple of
// this launch's mark, another launch's blocks are among them.
//
// An atomic takes as long as a load, so the steps are separate, and the input can be loaded between
// the first two.
class EpochRequest {
 public:
  TRTAR_FN void issue(const trtar_call_args& args, bool checks_headers) {
    if (thread() != 0) return;
    const int32_t marks = checks_headers ? 1 - blocks() : 1;
    found_.started = fetch_add_local(&args.group.state->started, block_weight(checks_headers));
    found_.marks = fetch_add_local(&args.group.state->overlap_check, args.mark * marks);
  }

  // A block barrier, after which every thread may read `block_counters`.
  TRTAR_FN void await() const {
    if (thread() == 0) block_counters() = found_;
    block_sync();
  }

 private:
  Counters found_;
};

TRTAR_FN bool is_alone(const trtar_call_args& args, Counters found) {
  return found.marks == args.mark * static_cast<int16_t>(found.marks);
}

TRTAR_FN void report_overlap(const trtar_call_args& args) {
  if (thread() == 0 && !is_alone(args, block_counters())) {
    announce_fault(args, TRTAR_FAULT_OVERLAP, 1 << args.group.rank);
  }
}

}  // namespace trtar
