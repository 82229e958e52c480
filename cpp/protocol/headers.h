// The check that ranks agree on a call, which also keeps them in step.
//
// The header block sends the call's signature to every peer and waits for theirs, while the workers
// move the data. So the check adds no trip: removing it measured no faster. A kernel ends only when
// this block has heard from every peer, so no rank gets more than one call ahead of another. That
// is why two sets of buffers, chosen by the parity of the epoch, are enough.
#pragma once

#include "protocol/call.h"

namespace trtar {

// XORs the epoch into the top bits of both words. Since each word shows its own epoch, a header
// needs no clearing and its words may arrive in any order. XOR undoes itself, so the receiver calls
// this too: a word of the current epoch comes out as the bare payload.
TRTAR_FN Pair xor_epoch(uint64_t epoch, Pair pair) {
  const uint64_t stamp = (epoch + 1) << TRTAR_HEADER_PAYLOAD_BITS;
  return {pair.first ^ stamp, pair.second ^ stamp};
}

// For a pair that has been through `xor_epoch` on both sides.
TRTAR_FN bool is_current(Pair pair) {
  return (pair.first | pair.second) >> TRTAR_HEADER_PAYLOAD_BITS == 0;
}

// Loads a peer's signature, and says whether all of it is of this epoch.
TRTAR_FN bool load_signature(const trtar_header& header, uint64_t epoch, trtar_signature& theirs) {
  const Pair low = xor_epoch(epoch, load_system(&header.signature[0]));
  const Pair high = xor_epoch(epoch, load_system(&header.signature[1]));
  theirs = {{low.first, low.second, high.first, high.second}};
  return is_current(low) & is_current(high);
}

TRTAR_FN bool agrees(const trtar_signature& theirs, const trtar_signature& ours) {
  uint64_t difference = 0;
  unrolled<4>([&](uint32_t i) { difference |= theirs.words[i] ^ ours.words[i]; });
  return difference == 0;
}

TRTAR_FN trtar_header& header_at(trtar_control& receiver, uint64_t epoch, uint32_t sender) {
  return receiver.headers[epoch % 2][sender];
}

// A mismatch need not be announced. Every rank sends its header before it reads any, so if any two
// ranks differ, each rank finds a peer that differs from itself.
template <typename Call>
TRTAR_FN void check_headers(Call& call) {
  const trtar_call_args& args = call.args;
  trtar_header* targets[Call::kPeersPerThread] = {};
  Pair addresses[Call::kPeersPerThread] = {};
  call.each_peer_of_thread([&](uint32_t i, uint32_t peer) {
    targets[i] = &header_at(*args.group.controls[peer], 0, call.rank());
    compute_now(targets[i]);
    // A call of one pass is never direct.
    if (!Call::kOnePass) addresses[i] = {args.addresses[peer].input, args.addresses[peer].output};
  });
  // Constants are cold at a launch, so these are loaded before the waits.
  trtar_control* own = args.group.own;
  compute_now(own);
  const bool must_fence = afresh(args.group.in_host_memory && thread() < kFewestThreads);
  call.begin_with_epoch();
  // Two streams use the communicator at once if the previous call has not finished by now, or if
  // more blocks have taken this epoch than the launch has. This load is used only after the first
  // poll, and so adds no latency.
  const uint64_t finished = load_system(&call.state.finished);
  // The header says that the last call's sentinels are back in place. The end of that kernel has
  // ensured so in this GPU's memory, but stores to host memory may still be on their way.
  if (must_fence) fence_system();
  // `clear_to_send` would delay the header by a load. Without it, a rank that has just failed may
  // send this one header, but a peer also needs its data or its arrival at a barrier.
  call.each_peer_of_thread([&](uint32_t i, uint32_t) {
    if (!call.healthy) return;
    trtar_header* header = targets[i] + call.epoch % 2 * TRTAR_MAX_RANKS;
    const uint64_t* words = args.signature.words;
    store_system(&header->signature[0], xor_epoch(call.epoch, {words[0], words[1]}));
    store_system(&header->signature[1], xor_epoch(call.epoch, {words[2], words[3]}));
    store_system(&header->addresses, xor_epoch(call.epoch, addresses[i]));
  });

  call.each_peer_of_thread([&](uint32_t, uint32_t peer) {
    trtar_signature theirs;
    auto arrived = [&] {
      return load_signature(header_at(*own, call.epoch, peer), call.epoch, theirs);
    };
    const bool early = arrived();
    if (finished / TRTAR_CALL_WEIGHT < call.epoch || call.started_before > call.workers()) {
      announce_fault(args, TRTAR_FAULT_OVERLAP, 1 << call.rank());
    } else if ((early || call.wait_for(peer, arrived)) && !agrees(theirs, args.signature)) {
      record_fault(args, TRTAR_FAULT_MISMATCH, 1 << peer, theirs);
    }
  });
}

}  // namespace trtar
