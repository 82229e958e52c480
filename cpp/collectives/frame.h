// The frame of every collective's kernel: number the call, split the grid into a herald and
// workers, and count the call as finished.
#pragma once

#include "device/call.h"
#include "device/herald.h"

namespace trtar {

// The share of TRTAR_CALL_WEIGHT of one of `parts`. The first makes up the difference.
TRTAR_FN uint64_t weight_of(bool first, uint32_t parts) {
  return first ? TRTAR_CALL_WEIGHT - (parts - 1) : 1;
}

template <typename Collective, typename Call>
TRTAR_FN void play_role(const trtar_call_args& args, uint64_t ticket) {
  Call call(args, ticket);
  if (block() == 0) {
    herald(call);
  } else {
    Collective::work(call);
  }
  // A short call cannot spare a block barrier, and a long one has too many warps for one counter.
  if (Call::kOnePass) {
    const uint32_t warps = blocks() * lanes() / kWarpLanes;
    warp_sync();
    if (lane() % kWarpLanes == 0)
      add_local(&call.control.finished, weight_of(block() + lane() == 0, warps));
  } else {
    block_sync();
    if (lane() == 0) add_local(&call.control.finished, weight_of(block() == 0, blocks()));
  }
}

// `Collective::work` runs on every worker lane, and calls `begin` before it touches a tensor.
template <typename Collective, int kRanks>
TRTAR_FN void run_call(const trtar_call_args& args) {
  // The ticket is drawn while the predecessor still runs. No later kernel can draw before this one
  // has: it starts only once every block here has admitted it or ended.
  uint64_t& ticket = block_shared<uint64_t>();
  if (lane() == 0)
    ticket = fetch_add_local(&own_control(args.group).started, weight_of(block() == 0, blocks()));
  block_sync();

  if constexpr (Collective::kHasOnePass && kRanks != kAnyRanks) {
    if (args.one_pass) return play_role<Collective, BasicCall<kRanks, true>>(args, ticket);
  }
  play_role<Collective, BasicCall<kRanks, false>>(args, ticket);
}

}  // namespace trtar
