// The frame of every collective's kernel: number the call, split the grid into a header block and
// workers, and count the call as finished.
#pragma once

#include "protocol/call.h"
#include "protocol/headers.h"

namespace trtar {

// The share of TRTAR_CALL_WEIGHT of this block. The first makes up the difference.
TRTAR_FN uint64_t block_weight() { return block() == 0 ? TRTAR_CALL_WEIGHT - (blocks() - 1) : 1; }

// Blocks of two launches that draw in turns could make up one call number between them. So they
// also answer a roll: a launch's marks add up to nothing, and the low bits count them.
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

template <typename Collective, typename Call, typename... More>
TRTAR_FN void play_role(const trtar_call_args& args, uint64_t counter, const More&... more) {
  Call call(args, counter);
  if (block() == 0) {
    check_headers(call);
  } else {
    Collective::work(call, more...);
  }
  block_sync();
  if (thread() == 0) add_local(&call.control.finished, block_weight());
}

// `Collective::work` runs on every worker thread, and calls `begin` before it touches a tensor.
template <typename Collective, int kRanks, typename... More>
TRTAR_FN void run_call(const trtar_call_args& args, const More&... more) {
  // The epoch is drawn while the predecessor still runs. No later kernel can draw before this one
  // has: it starts only once every block here has admitted it or ended.
  if (thread() == 0) take_epoch(args);
  block_sync();
  const uint64_t counter = block_counter();

  if constexpr (Collective::kHasOnePass && kRanks != kAnyRanks) {
    if (args.one_pass)
      return play_role<Collective, BasicCall<kRanks, true>>(args, counter, more...);
  }
  play_role<Collective, BasicCall<kRanks, false>>(args, counter, more...);
}

// For a collective with arguments of its own, round the call's.
template <typename Collective, int kRanks, typename Args>
TRTAR_FN void run_wrapped_call(const Args& args) {
  run_call<Collective, kRanks>(args.call, args);
}

}  // namespace trtar
