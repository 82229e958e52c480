// The check that ranks agree.
//
// One block of each launch trades the call's header with every peer while the others move the data,
// so agreement costs no extra trip. A kernel ends only when its herald has heard from everyone,
// which keeps any two ranks within one call of each other.
#pragma once

#include "device/call.h"

namespace trtar {

// Each word of a header bears its call's stamp, so headers need no clearing and may arrive torn.
TRTAR_FN uint64_t stamp_of(uint64_t number) { return (number + 1) << TRTAR_HEADER_PAYLOAD_BITS; }

TRTAR_FN bool operator==(const trtar_signature& a, const trtar_signature& b) {
  return a.words[0] == b.words[0] && a.words[1] == b.words[1];
}

// False if the peer's header for this call has not arrived whole.
template <typename Call>
TRTAR_FN bool read_header(const Call& call, uint32_t peer, trtar_header& theirs) {
  const trtar_header& header = call.control.headers[call.number % 2][peer];
  uint64_t stamps = 0;
  auto open = [&](uint64_t word) {
    const uint64_t payload = word ^ stamp_of(call.number);
    stamps |= payload;
    return payload;
  };
  // The last load acquires, as a direct call goes on to read the peer's tensor.
  theirs = {{{open(load_system(&header.signature.words[0])),
              open(load_system(&header.signature.words[1]))}},
            {open(load_system(&header.offer.input)), open(acquire_system(&header.offer.output))}};
  return stamps >> TRTAR_HEADER_PAYLOAD_BITS == 0;
}

template <typename Call>
TRTAR_FN bool receive_header(Call& call, uint32_t peer, trtar_header& theirs) {
  return call.wait_for(peer, [&] { return read_header(call, peer, theirs); });
}

// Whether headers go out was settled by the ticket, before any lane could find a mismatch. So a
// mismatch need not be announced: if any two ranks differ, every rank sees a difference for itself.
template <typename Call>
TRTAR_FN void herald(Call& call) {
  const trtar_call_args& args = call.args;
  const uint64_t stamp = stamp_of(call.number);
  call.each_peer_of_lane([&](uint32_t peer) {
    trtar_header* header = &args.group.controls[peer]->headers[call.number % 2][call.rank()];
    const trtar_offer offer = args.offers[peer];
    compute_now(header);
    call.begin();
    if (!call.healthy) return;
    store_system(&header->signature.words[0], args.signature.words[0] | stamp);
    store_system(&header->signature.words[1], args.signature.words[1] | stamp);
    store_system(&header->offer.input, offer.input | stamp);
    store_system(&header->offer.output, offer.output | stamp);
  });
  call.begin();

  // An unfinished predecessor, or a number that more than this launch's workers have drawn, means
  // that two streams use the communicator at once. The load flies alongside the first poll.
  const uint64_t finished = load_system(&call.control.finished);
  call.each_peer_of_lane([&](uint32_t peer) {
    trtar_header theirs;
    const bool early = read_header(call, peer, theirs);
    if (finished / TRTAR_CALL_WEIGHT < call.number || call.drawn_before > call.workers()) {
      announce_fault(args, call.number, TRTAR_FAULT_OVERLAP, 1 << call.rank());
    } else if ((early || receive_header(call, peer, theirs)) &&
               !(theirs.signature == args.signature)) {
      record_fault(args, call.number, TRTAR_FAULT_MISMATCH, 1 << peer, theirs.signature);
    }
  });
}

}  // namespace trtar
