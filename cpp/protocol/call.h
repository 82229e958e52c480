// One thread's view of a call: its number, its place in the grid and the group, and its waits.
#pragma once

#include <type_traits>

#include "abi/launch.h"
#include "platform/platform.h"
#include "protocol/fault.h"
#include "protocol/tensor.h"

namespace trtar {

// A short call's time goes to instructions as much as to memory. So each algorithm is built for
// each rank count on whole tensors, and again with no loops for a call of one pass. One more build,
// for kAnyRanks, takes all the rest. They speak one protocol, and may differ between ranks.
constexpr int kAnyRanks = 0;

template <int kRanks, bool kSinglePass>
class BasicCall {
 public:
  static constexpr bool kWhole = kRanks != kAnyRanks, kOnePass = kSinglePass;
  // How many packets, one from each rank, a thread may hold in registers.
  static constexpr int kWidth = kWhole ? kRanks : TRTAR_MAX_RANKS;
  using Tensor = std::conditional_t<kWhole, WholeTensor<!kOnePass>, AnyTensor>;
  using Index = typename Tensor::Index;

  TRTAR_FN BasicCall(const trtar_call_args& args, uint64_t counter)
      : args(args),
        control(*args.group.own),
        epoch(epoch_of(counter)),
        drawn_before(counter % TRTAR_CALL_WEIGHT),
        healthy(counter < kFailedBit) {}

  // Until this returns, the stream's previous kernel may still be running.
  TRTAR_FN void begin() const {
    pdl_wait();
    if (args.early_trigger) pdl_trigger();
  }

  // The epoch misses a failure of the previous call, so this comes between `begin` and the first
  // data sent. After the input's loads, its latency hides behind theirs.
  TRTAR_FN void check_health() { healthy &= !peek_local(&control.failed); }

  TRTAR_FN uint32_t rank() const { return args.group.rank; }
  TRTAR_FN uint32_t world_size() const { return kWhole ? kRanks : args.group.world_size; }
  TRTAR_FN Tensor input() const { return {args.input, args.bytes}; }
  TRTAR_FN Tensor output() const { return {args.output, args.bytes}; }

  // The rank `distance` places on round the ring, for a distance of at most the world size.
  TRTAR_FN uint32_t rank_at(uint32_t distance) const {
    uint32_t sum = rank() + distance;
    return sum < world_size() ? sum : sum - world_size();
  }

  TRTAR_FN uint32_t distance_to(uint32_t other) const {
    return other < rank() ? other + world_size() - rank() : other - rank();
  }

  // Calls `body` for `first` up to the world size, unrolled, so that it may index registers.
  template <typename Body>
  TRTAR_FN void each(uint32_t first, Body body) const {
    TRTAR_UNROLL
    for (uint32_t i = first; i < kWidth; ++i) {
      if (i < world_size()) body(i);
    }
  }

  // Deals the peers out to the block's first threads. On a GPU, no thread gets two.
  template <typename Body>
  TRTAR_FN void each_peer_of_thread(Body body) const {
    TRTAR_UNROLL
    for (uint32_t first = 1; first < kWidth; first += kFewestThreads) {
      const uint32_t distance = first + thread();
      if (thread() < kFewestThreads && distance < world_size()) body(rank_at(distance));
    }
  }

  // Block 0 is the header block, and the rest are workers.
  TRTAR_FN uint32_t worker() const { return block() - 1; }
  TRTAR_FN uint32_t workers() const { return blocks() - 1; }

  // Polls until `ready()`. `late()` names a rank that is holding this one up. Once the group has
  // failed every wait returns false at once, so a kernel runs on to its end with no special path.
  //
  // What `ready` keeps between polls, `reset` sets up afresh after each look at the clock. So none
  // of it has to be spilled round that call.
  template <typename Reset, typename Ready, typename Late>
  TRTAR_FN bool wait(Reset reset, Ready ready, Late late) {
    for (uint64_t since = 0;;) {
      reset();
      TRTAR_NO_UNROLL
      for (uint32_t polls = 0; polls < kPollsPerCheck; ++polls) {
        if (__builtin_expect(ready() | !healthy, 1)) return healthy;
        relax();
      }
      since = mind_deadline(args, late(), since);
      healthy = since != 0;
    }
  }

  template <typename Ready>
  TRTAR_FN bool wait_for(uint32_t peer, Ready ready) {
    return wait([] {}, ready, [&] { return peer; });
  }

  const trtar_call_args& args;
  trtar_control& control;
  const uint64_t epoch;
  // The weight of the blocks that drew this number before this one did.
  const uint32_t drawn_before;
  // A thread that is not healthy must write nothing that a peer could consume.
  bool healthy;
};

// Calls `body` for 0 up to `kCount`, so that it may index registers.
template <uint32_t kCount, typename Body>
TRTAR_FN void unrolled(Body body) {
  TRTAR_UNROLL
  for (uint32_t i = 0; i < kCount; ++i) body(i);
}

// A NaN in every type. It takes the place of whatever a failed call did not receive.
TRTAR_FN Packet poison() { return {{~0u, ~0u, ~0u, ~0u}}; }

}  // namespace trtar
