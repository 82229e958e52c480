// One thread's view of a call: its epoch, its place in the grid and in the group, and its one way
// to wait.
#pragma once

#include <type_traits>

#include "abi/launch.h"
#include "platform/platform.h"
#include "protocol/collective.h"
#include "protocol/epoch.h"
#include "protocol/fault.h"
#include "protocol/tensor.h"

namespace trtar {

// A short call spends as much time on instructions as on memory. So each algorithm is specialised
// for the world sizes in its row of the kernel table, on tensors that are whole packets, and again
// without loops if it sets `kHasOnePass`. The general kernel, for kAnyRanks, takes everything else.
// All use the same layout in memory, so ranks whose pointers are aligned differently may run
// different ones in one call.
constexpr int kAnyRanks = 0;

template <int kRanks, bool kSinglePass, bool kHeadersLast = false>
class BasicCall {
 public:
  static constexpr bool kWhole = kRanks != kAnyRanks, kOnePass = kSinglePass;
  // How many packets, one from each rank, a thread may hold in registers.
  static constexpr int kWidth = kWhole ? kRanks : TRTAR_MAX_RANKS;
  using Tensor = std::conditional_t<kWhole, WholeTensor<!kOnePass>, AnyTensor>;
  using Index = typename Tensor::Index;

  // A block has its epoch before it triggers the next kernel, which therefore cannot overtake it. A
  // call with loops takes the epoch here. A call of one pass is so short that this wait would add a
  // tenth to it, so it asks in `begin`, loads its input, and gets the answer in `clear_to_send`.
  TRTAR_FN explicit BasicCall(const trtar_call_args& args) : args(args), state(*args.group.state) {
    if (kOnePass) return;
    request_.issue(args, checks_headers());
    await_epoch();
    report_overlap(args);
  }

  // Waits for the stream's previous kernel, which under PDL may still be writing the input. What
  // comes before this overlaps with that kernel, if it triggers early.
  TRTAR_FN void begin() {
    if (kOnePass) request_.issue(args, checks_headers());
    pdl_wait();
    if (!kOnePass && args.early_trigger) pdl_trigger();
  }

  // The epoch was read while the previous call still ran, and that call may have failed since. A
  // failed rank must send no data, so call this between `begin` and the first send. Placed after
  // the input's loads, its latency hides behind theirs. In a call of one pass it is a block
  // barrier, which every thread reaches exactly once.
  TRTAR_FN void clear_to_send() {
    const bool failed = peek_local(&state.failed);
    if (kOnePass) {
      await_epoch();
      pdl_trigger();
    }
    healthy &= !failed;
  }

  // The same for a call of one pass that triggers later by itself. Loads return in order, so a long
  // run of them must start after the check's own.
  template <typename StartLoads>
  TRTAR_FN void clear_to_send_beside(StartLoads start_loads) {
    const bool failed = peek_local(&state.failed);
    start_loads();
    await_epoch();
    healthy &= !failed;
  }

  // `begin` for the header block, which has no input to load and needs the epoch for its first
  // store.
  TRTAR_FN void begin_with_epoch() {
    if (kOnePass) {
      request_.issue(args, checks_headers());
      await_epoch();
      report_overlap(args);
    }
    pdl_wait();
    // A product and the kernel behind it can fill a GPU, and so keep out another group's call that
    // a peer runs first. Its header block therefore triggers only once it has the peers' headers.
    if (!kHeadersLast && (kOnePass || args.early_trigger)) pdl_trigger();
  }

  // Lets a loop that needs every register forget the epoch.
  TRTAR_FN void reread_epoch() { epoch = epoch_of(block_counters().started); }

  // Counts the block as finished. A worker of one pass reports an overlap only now, as a branch
  // before its sends would make it wait for the input and the epoch in turn.
  TRTAR_FN void end() {
    if (kOnePass) report_overlap(args);
    block_sync();
    if (thread() == 0) add_local(&state.finished, block_weight(checks_headers()));
  }

  TRTAR_FN uint32_t rank() const { return args.group.rank; }
  TRTAR_FN uint32_t world_size() const { return kWhole ? kRanks : args.group.world_size; }
  TRTAR_FN trtar_control& control() const { return *args.group.own; }
  TRTAR_FN Tensor input() const { return {args.input, args.bytes}; }
  TRTAR_FN Tensor output() const { return {args.output, args.bytes}; }

  // The rank `distance` places on around the ring, for a distance of at most the world size.
  TRTAR_FN uint32_t rank_at(uint32_t distance) const {
    uint32_t sum = rank() + distance;
    // In a kernel with loops, the compiler would hoist each of these into a register.
    if constexpr (kOnePass && kWhole && (kRanks & (kRanks - 1)) == 0) return sum % kRanks;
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

  static constexpr uint32_t kPeersPerThread = (kWidth + kFewestThreads - 2) / kFewestThreads;

  // Calls `body(i, peer)` for each peer, spread over the block's first threads, where `i` counts
  // this thread's peers. On a GPU, a thread gets at most one.
  template <typename Body>
  TRTAR_FN void each_peer_of_thread(Body body) const {
    TRTAR_UNROLL
    for (uint32_t i = 0; i < kPeersPerThread; ++i) {
      const uint32_t distance = 1 + i * kFewestThreads + thread();
      if (thread() < kFewestThreads && distance < world_size()) body(i, rank_at(distance));
    }
  }

  // One block checks the headers, and the others are the workers.
  TRTAR_FN bool checks_headers() const { return block() == (kHeadersLast ? workers() : 0); }
  TRTAR_FN uint32_t worker() const { return kHeadersLast ? block() : block() - 1; }
  TRTAR_FN uint32_t workers() const { return blocks() - 1; }

  // Polls until `ready()`, the deadline or an abort. `late()` names a rank that this one still
  // waits for. Once the group has failed, every wait returns false at once, so a kernel runs on to
  // its end and needs no error path.
  //
  // The deadline check takes many registers. `reset` rebuilds the polling state after each such
  // check, so that this state need not be spilled across it.
  //
  // With `kInline` that check is no real call, which measured up to 9% slower where a short call
  // polls many ranks.
  template <bool kInline = kOnePass && (kWidth > 4), typename Reset, typename Ready, typename Late>
  TRTAR_FN bool wait(Reset reset, Ready ready, Late late) {
    for (uint64_t since = 0;;) {
      reset();
      TRTAR_NO_UNROLL
      for (uint32_t polls = 0; polls < kPollsPerCheck; ++polls) {
        if (__builtin_expect(ready() | !healthy, 1)) return healthy;
        relax();
      }
      if constexpr (kInline) {
        since = check_deadline(args, late(), since);
      } else {
        since = call_check_deadline(args, late(), since);
      }
      healthy = since != 0;
    }
  }

  template <typename Ready>
  TRTAR_FN bool wait_for(uint32_t peer, Ready ready) {
    return wait([] {}, ready, [&] { return peer; });
  }

  const trtar_call_args& args;
  trtar_state& state;
  uint64_t epoch;
  // What blocks had added to this epoch before this one. See the overlap check in headers.h.
  uint32_t started_before;
  // False once the group has failed. Such a thread must write nothing that a peer could consume.
  bool healthy;

 private:
  TRTAR_FN void await_epoch() {
    request_.await();
    const Counters found = block_counters();
    epoch = epoch_of(found.started);
    started_before = found.started % TRTAR_CALL_WEIGHT;
    healthy = (found.started < kFailedBit) & is_alone(args, found);
  }

  EpochRequest request_;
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
