// Barrier-free messages: the sender pushes a packet into the peer's memory, and the peer polls the
// packet itself. One one-way trip, and no bytes but the payload.
//
// A rank's mail is four banks, chosen by the parity of the call and of the round. A bank is a row
// of boxes, one for each message of a round, and a box holds a span of packets.
#pragma once

#include "device/call.h"
#include "device/platform.h"

namespace trtar {

// An empty word is all ones. That is a NaN in all three types, and so is the word just below,
// which is sent in its place.
constexpr uint32_t kEmptyWord = 0xffffffff;

class Mailbox {
 public:
  TRTAR_FN explicit Mailbox(const Call& call) : call_(call) {}

  // Round r + 2 reuses the bank of round r. A peer writes there only after it has received what
  // this lane sent in round r + 1, and the fence puts the clearing of round r before that.
  TRTAR_FN void begin_round(uint32_t round) {
    if (round > 0 && call_.args.rounds > 2) fence_system();
    bank_ = (call_.number % 2 * 2 + round % 2) * call_.args.group.bank_packets;
  }

  TRTAR_FN void send(uint32_t distance, uint32_t box, uint32_t at, Packet packet) const {
    TRTAR_UNROLL
    for (uint32_t& word : packet.words) word = word < kEmptyWord ? word : kEmptyWord - 1;
    if (call_.healthy) store_system(slot(distance, box, at), packet);
  }

  template <int kWidth>
  TRTAR_FN void send_to_all(uint32_t box, uint32_t at, const Packet& packet) const {
    TRTAR_UNROLL
    for (uint32_t distance = 1; distance < kWidth; ++distance) {
      if (distance < call_.world_size()) send(distance, box, at, packet);
    }
  }

  TRTAR_FN bool receive(uint32_t peer, uint32_t box, uint32_t at, Packet& packet) const {
    for (Patience patience; !arrived(packet = load_system(slot(0, box, at)));) {
      if (!patience.keep_waiting(call_, peer)) return false;
    }
    clear(box, at);
    return true;
  }

  // Fills `packets[peer]` from box `first_box + peer` for every peer, all loads in flight at once.
  template <int kWidth>
  TRTAR_FN bool receive_from_all(uint32_t first_box, uint32_t at, Packet (&packets)[kWidth],
                                 const Packet& own) const {
    for (Patience patience;;) {
      TRTAR_UNROLL
      for (uint32_t peer = 0; peer < kWidth; ++peer) {
        packets[peer] = is_peer(peer) ? load_system(slot(0, first_box + peer, at)) : Packet{};
      }
      uint32_t late = kWidth;
      TRTAR_UNROLL
      for (uint32_t peer = 0; peer < kWidth; ++peer) {
        if (!arrived(packets[peer])) late = peer;
      }
      if (late == kWidth) break;
      if (!patience.keep_waiting(call_, late)) return false;
    }
    TRTAR_UNROLL
    for (uint32_t peer = 0; peer < kWidth; ++peer) {
      if (is_peer(peer)) clear(first_box + peer, at);
      // As a select on each word, or the compiler indexes `packets` and moves it to the stack.
      TRTAR_UNROLL
      for (int i = 0; i < 4; ++i) packets[peer].words[i] |= peer == call_.rank() ? own.words[i] : 0;
    }
    return true;
  }

 private:
  // The words of a packet may land in any order.
  static TRTAR_FN bool arrived(const Packet& p) {
    return (p.words[0] != kEmptyWord) & (p.words[1] != kEmptyWord) & (p.words[2] != kEmptyWord) &
           (p.words[3] != kEmptyWord);
  }

  TRTAR_FN bool is_peer(uint32_t rank) const {
    return rank < call_.world_size() && rank != call_.rank();
  }

  TRTAR_FN Packet* slot(uint32_t distance, uint32_t box, uint32_t at) const {
    return static_cast<Packet*>(call_.args.group.mail[distance]) +
           (bank_ + box * call_.args.span + at);
  }

  TRTAR_FN void clear(uint32_t box, uint32_t at) const {
    store_system(slot(0, box, at), {{kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord}});
  }

  const Call& call_;
  uint32_t bank_ = 0;
};

}  // namespace trtar
