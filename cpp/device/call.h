// The frame of every collective: its number, its bounded waits, and the check that ranks agree.
//
// Block 0 is the herald. It trades the call's signature with every peer while the other blocks,
// the workers, move the data, so agreement costs no extra trip. A kernel ends only when its herald
// has heard from everyone, which keeps any two ranks within one call of each other.
#pragma once

#include "abi/launch.h"
#include "device/fault.h"
#include "device/platform.h"
#include "device/tensor.h"

namespace trtar {

struct Call {
  TRTAR_FN uint32_t rank() const { return args.group.rank; }
  TRTAR_FN uint32_t world_size() const { return args.group.world_size; }
  TRTAR_FN Tensor input() const { return {args.input, args.bytes}; }
  TRTAR_FN Tensor output() const { return {args.output, args.bytes}; }

  // The rank `distance` places on round the ring, for a distance of at most the world size.
  TRTAR_FN uint32_t rank_at(uint32_t distance) const {
    uint32_t sum = rank() + distance;
    return sum < world_size() ? sum : sum - world_size();
  }

  // A worker lane serves the same offsets of a span in every round and on every rank.
  TRTAR_FN uint32_t first_offset() const { return (block() - 1) * lanes() + lane(); }
  TRTAR_FN uint32_t offset_stride() const { return (blocks() - 1) * lanes(); }

  const trtar_call_args& args;
  uint64_t number;
  // False if an earlier call failed. Such a call must write nothing that a peer could consume.
  bool healthy;
};

// One wait. Ask it after each poll that came back empty.
class Patience {
 public:
  TRTAR_FN bool keep_waiting(const Call& call, uint32_t peer) {
    relax();
    if (__builtin_expect(++polls_ % kPollsPerCheck != 0, 1)) return call.healthy;
    since_ = mind_deadline(call.args, call.number, peer, since_);
    return since_ != 0;
  }

 private:
  uint32_t polls_ = 0;
  uint64_t since_ = 0;
};

// The blocks of a launch add up to this on the `started` and `finished` counters, whatever the
// grid. So every block reads the same call number, from a counter that no host code advances.
constexpr uint64_t kCallWeight = 1 << 16;

TRTAR_FN uint64_t block_weight() { return block() == 0 ? kCallWeight - (blocks() - 1) : 1; }

// Each word of a header bears its call's stamp, so headers need no clearing and may arrive torn.
TRTAR_FN uint64_t stamp_of(const Call& call) { return (call.number + 1) << TRTAR_HEADER_PAYLOAD_BITS; }

TRTAR_FN bool receive_header(const Call& call, uint32_t peer, trtar_signature& theirs) {
  const trtar_signature& header = own_control(call.args.group).headers[call.number % 2][peer];
  for (Patience patience;;) {
    theirs.words[0] = load_system(&header.words[0]) ^ stamp_of(call);
    theirs.words[1] = load_system(&header.words[1]) ^ stamp_of(call);
    if ((theirs.words[0] | theirs.words[1]) >> TRTAR_HEADER_PAYLOAD_BITS == 0) return true;
    if (!patience.keep_waiting(call, peer)) return false;
  }
}

TRTAR_FN void send_header(const Call& call, uint32_t peer) {
  trtar_signature& header = call.args.group.controls[peer]->headers[call.number % 2][call.rank()];
  store_system(&header.words[0], call.args.signature.words[0] | stamp_of(call));
  store_system(&header.words[1], call.args.signature.words[1] | stamp_of(call));
}

TRTAR_FN void herald(const Call& call) {
  const trtar_call_args& args = call.args;
  // An unfinished predecessor means that two streams use the communicator at once.
  const bool alone = load_system(&own_control(args.group).finished) / kCallWeight >= call.number;
  TRTAR_NO_UNROLL
  for (uint32_t distance = lane() + 1; distance < call.world_size(); distance += lanes()) {
    if (!alone) announce_fault(args, call.number, TRTAR_FAULT_OVERLAP, 1 << call.rank());
    if (alone && call.healthy) send_header(call, call.rank_at(distance));
  }
  // Every header is out before any lane can find a mismatch and fail the call. So a mismatch need
  // not be announced: if any two ranks differ, every rank sees a difference for itself.
  block_sync();
  TRTAR_NO_UNROLL
  for (uint32_t distance = lane() + 1; distance < call.world_size(); distance += lanes()) {
    uint32_t peer = call.rank_at(distance);
    trtar_signature theirs;
    if (!receive_header(call, peer, theirs)) return;
    if (theirs.words[0] != args.signature.words[0] || theirs.words[1] != args.signature.words[1]) {
      return record_fault(args, call.number, TRTAR_FAULT_MISMATCH, 1 << peer, theirs);
    }
  }
}

// Fills the lane's own packets with NaN. In place, any others may be input still to be sent.
TRTAR_FN void poison_output(const Call& call) {
  TRTAR_NO_UNROLL
  for (uint64_t start = 0; start * sizeof(Packet) < call.args.bytes; start += call.args.span) {
    TRTAR_NO_UNROLL
    for (uint32_t at = call.first_offset(); at < call.args.span; at += call.offset_stride()) {
      call.output().store(start + at, {{~0u, ~0u, ~0u, ~0u}});
    }
  }
}

// `Collective::work` runs on each worker lane, and returns false if a wait gave up.
template <typename Collective>
TRTAR_FN void run_call(const trtar_call_args& args) {
  trtar_control& control = own_control(args.group);
  // The number is drawn while the predecessor still runs. No later kernel can draw before this one
  // has: it starts only once every block here has admitted it or ended.
  if (lane() == 0) block_shared<uint64_t>() = fetch_add_local(&control.started, block_weight());
  block_sync();
  uint64_t number = block_shared<uint64_t>() / kCallWeight;

  await_predecessor();
  if (args.admit_successor) admit_successor();

  Call call{args, number, !peek_local(&control.failed)};
  if (block() == 0) {
    herald(call);
  } else if (!Collective::work(call) || !call.healthy) {
    poison_output(call);
  }
  block_sync();
  if (lane() == 0) add_local(&control.finished, block_weight());
}

}  // namespace trtar
