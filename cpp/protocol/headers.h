// The check that ranks agree.
//
// One block of each launch trades the call's header with every peer while the others move the data,
// so agreement costs no extra trip. A kernel ends only when its header block has heard from
// everyone, which keeps any two ranks within one call of each other.
#pragma once

#include "protocol/call.h"

namespace trtar {

// Each word of a header bears its call's stamp, so headers need no clearing and may arrive torn.
// Stamping a stamped pair opens it.
TRTAR_FN Pair stamped(uint64_t epoch, Pair pair) {
  const uint64_t stamp = (epoch + 1) << TRTAR_HEADER_PAYLOAD_BITS;
  return {pair.first ^ stamp, pair.second ^ stamp};
}

TRTAR_FN bool is_open(Pair pair) {
  return (pair.first | pair.second) >> TRTAR_HEADER_PAYLOAD_BITS == 0;
}

TRTAR_FN bool agrees(Pair theirs, const trtar_signature& ours) {
  return theirs.first == ours.words[0] && theirs.second == ours.words[1];
}

TRTAR_FN trtar_header& header_at(trtar_control& receiver, uint64_t epoch, uint32_t sender) {
  return receiver.headers[epoch % 2][sender];
}

// Whether headers go out was settled by the epoch, before any thread could find a mismatch. So a
// mismatch need not be announced: if any two ranks differ, every rank sees a difference for itself.
template <typename Call>
TRTAR_FN void check_headers(Call& call) {
  const trtar_call_args& args = call.args;
  call.each_peer_of_thread([&](uint32_t peer) {
    trtar_header* header = &header_at(*args.group.controls[peer], call.epoch, call.rank());
    const Pair signature = stamped(call.epoch, {args.signature.words[0], args.signature.words[1]});
    const Pair addresses =
        stamped(call.epoch, {args.addresses[peer].input, args.addresses[peer].output});
    compute_now(header);
    call.begin();
    if (!call.healthy) return;
    store_system(&header->signature, signature);
    store_system(&header->addresses, addresses);
  });
  call.begin();

  // An unfinished predecessor, or a number that more than this launch's workers have drawn, means
  // that two streams use the communicator at once. The load flies alongside the first poll.
  const uint64_t finished = load_system(&call.control.finished);
  call.each_peer_of_thread([&](uint32_t peer) {
    Pair theirs;
    auto arrived = [&] {
      const trtar_header& header = header_at(call.control, call.epoch, peer);
      return is_open(theirs = stamped(call.epoch, load_system(&header.signature)));
    };
    const bool early = arrived();
    if (finished / TRTAR_CALL_WEIGHT < call.epoch || call.drawn_before > call.workers()) {
      announce_fault(args, TRTAR_FAULT_OVERLAP, 1 << call.rank());
    } else if ((early || call.wait_for(peer, arrived)) && !agrees(theirs, args.signature)) {
      record_fault(args, TRTAR_FAULT_MISMATCH, 1 << peer, {{theirs.first, theirs.second}});
    }
  });
}

}  // namespace trtar
