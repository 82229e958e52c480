/* The headers by which ranks check that they are making the same call (protocol/headers.h). They
 * alternate between two banks, and each carries a stamp made from its call's epoch. A reader tells
 * a new header from an old one by that stamp, so no header needs clearing.
 *
 * A header is only ever polled, so a store that lands late looks like a slow reader. The model can
 * therefore let header stores land at once. */

typedef Header {
  byte stamp, signature;
  bool addresses
}
Header headers[RANKS * 2 * RANKS];

#ifdef ONE_HEADER_BANK
#define header_bank 0
#else
#define header_bank (epoch % 2)
#endif
#define header(owner, sender) headers[((owner) * 2 + header_bank) * RANKS + (sender)]

#ifdef ONE_BIT_STAMP
#define STAMPS 2
#else
#define STAMPS CALLS
#endif
#define own_stamp ((epoch + 1) % STAMPS)
#define header_has_arrived(peer) (header(rank, peer).stamp == own_stamp)
#define header_is_of_this_call(peer) (header(rank, peer).signature == call)

inline receive_headers() {
  every_peer(header_has_arrived);
  forbid(wrong_value, !every_peer(header_is_of_this_call))
}

inline send_headers() {
  d_step {
#if defined(HOST_MEMORY) && !defined(NO_HEADER_FENCE)
    flush_ended_kernels();
#endif
    for (distance : 1 .. RANKS - 1) {
      header(rank_at(distance), rank).stamp = own_stamp;
      header(rank_at(distance), rank).signature = call;
      header(rank_at(distance), rank).addresses = registered[rank]
    };
    skip
  }
}

inline check_headers() {
#ifndef HEADER_BEFORE_BEGIN
  send_headers();
#endif
  d_step { forbid(false_overlap, finished[rank] / CALL_WEIGHT < epoch) };
  yield();
  d_step { receive_headers() }
}
