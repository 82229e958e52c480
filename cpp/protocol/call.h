// One thread's view of a call: its epoch, its place in the grid and in the group, and its one way
// to wait.
#pragma once

#include <type_traits>

#include "abi/launch.h"
#include "platform/platform.h"
#include "protocol/collective.h"
#include "protocol/fault.h"
#include "protocol/tensor.h"

namespace trtar {

// A short call spends as much time on instructions as on memory. So each algorithm is specialised
// for the world sizes in its row of the kernel table, on tensors that are whole packets, and again
// without loops if it sets `kHasOnePass`. The general kernel, for kAnyRanks, takes everything else.
// All use the same layout in memory, so ranks whose pointers are aligned differently may run
// different ones in one call.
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
        started_before(counter % TRTAR_CALL_WEIGHT),
        healthy(counter < kFailedBit) {}

  // Waits for the stream's previous kernel, which under PDL may still be writing the input. Address
  // arithmetic that comes before this overlaps with that kernel.
  TRTAR_FN void begin() const {
    pdl_wait();
    if (args.early_trigger) pdl_trigger();
  }

  // The epoch was read while the previous call still ran, and that call may have failed since. A
  // failed rank must send no data, so call this between `begin` and the first send. Placed after
  // the input's loads, its latency hides behind theirs.
  TRTAR_FN void check_health() { healthy &= !peek_local(&control.failed); }

  TRTAR_FN uint32_t rank() const { return args.group.rank; }
  TRTAR_FN uint32_t world_size() const { return kWhole ? kRanks : args.group.world_size; }
  TRTAR_FN Tensor input() const { return {args.input, args.bytes}; }
  TRTAR_FN Tensor output() const { return {args.output, args.bytes}; }

  // The rank `distance` places on around the ring, for a distance of at most the world size.
  TRTAR_FN uint32_t rank_at(uint32_t distance) const {
    uint32_t sum = rank() + distance;
    return sum < world_size() ? sum : sum - world_size();
  }

  TRTAR_FN uint32_t distance_to(uint32_t other) const {
    return other < rank() ? other + world_size() - rank() : other - rank();
  }

  // Calls `body(i)` from `first` up to the world size. The loop is unrolled, so that arrays indexed
  // by `i` stay in registers.
  template <typename Body>
  TRTAR_FN void each(uint32_t first, Body body) const {
    TRTAR_UNROLL
    for (uint32_t i = first; i < kWidth; ++i) {
      if (i < world_size()) body(i);
    }
  }

  // Calls `body(peer)` for each peer, spread over the block's first threads. On a GPU, a thread
  // gets at most one.
  template <typename Body>
  TRTAR_FN void each_peer_of_thread(Body body) const {
    TRTAR_UNROLL
    for (uint32_t first = 1; first < kWidth; first += kFewestThreads) {
      const uint32_t distance = first + thread();
      if (thread() < kFewestThreads && distance < world_size()) body(rank_at(distance));
    }
  }

  // Block 0 checks the headers, and the other blocks are the workers.
  TRTAR_FN uint32_t worker() const { return block() - 1; }
  TRTAR_FN uint32_t workers() const { return blocks() - 1; }

  // Polls until `ready()`, the deadline or an abort. `late()` names a rank that this one still
  // waits for. Once the group has failed, every wait returns false at once, so a kernel runs on to
  // its end and needs no error path.
  //
  // The deadline check takes many registers. `reset` rebuilds the polling state after each such
  // check, so that this state need not be spilled across it.
  template <typename Reset, typename Ready, typename Late>
  TRTAR_FN bool wait(Reset reset, Ready ready, Late late) {
    for (uint64_t since = 0;;) {
      reset();
      TRTAR_NO_UNROLL
      for (uint32_t polls = 0; polls < kPollsPerCheck; ++polls) {
        if (__builtin_expect(ready() | !healthy, 1)) return healthy;
        relax();
      }
      since = check_deadline(args, late(), since);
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
  // What blocks had added to this epoch before this one. See the overlap check in headers.h.
  const uint32_t started_before;
  // False once the group has failed. Such a thread must write nothing that a peer could consume.
  bool healthy;
};

// Calls `body(i)` up to `kCount`, unrolled, so that arrays indexed by `i` stay in registers.
template <uint32_t kCount, typename Body>
TRTAR_FN void unrolled(Body body) {
  TRTAR_UNROLL
  for (uint32_t i = 0; i < kCount; ++i) body(i);
}

// All ones, which is a NaN in every type. It stands in for whatever a failed call did not receive,
// and it is also the Lamport buffer's sentinel.
TRTAR_FN Packet poison() { return {{~0u, ~0u, ~0u, ~0u}}; }

}  // namespace trtar
