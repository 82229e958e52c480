// Lamport buffers: messages with no flag and no barrier. An unused slot holds a sentinel. The
// sender stores a packet into the receiver's slot, and the receiver polls the slot until the
// sentinel is gone, and then puts it back. That is one one-way trip, and no bytes but the payload.
//
// A rank's buffer has four banks, chosen by the parity of the epoch and of the round. In a round,
// each offset of the span has one slot for every message that it receives, and the same thread
// serves it on every rank. Slots are laid out as [warp][slot][lane], so that accesses coalesce and
// a thread's slots are a constant distance apart.
//
// The receiver restores the sentinel at once, while the slot is in L2. Doing that a call later
// measured at most 3% faster for short calls, and up to 47% slower for longer ones. Pausing between
// polls gained nothing.
#pragma once

#include "platform/platform.h"
#include "protocol/call.h"

namespace trtar {

// The sentinel is a NaN in all three types, and so is the word just below it, which is sent in its
// place. So no sum changes, whereas a sentinel of -0.0 would lose the sign of a zero.
constexpr uint32_t kSentinel = 0xffffffff;

// A vector store is atomic only for each word, so a packet has arrived only when none of its words
// is the sentinel. The sentinel is the largest word, so one comparison with this tells.
TRTAR_FN uint32_t largest_word(const Packet& p) {
  return larger(larger(p.words[0], p.words[1]), larger(p.words[2], p.words[3]));
}

// A packet that may be sent, since none of its words is the sentinel.
struct Sanitised {
  TRTAR_FN explicit Sanitised(const Packet& content) {
    TRTAR_UNROLL
    for (int i = 0; i < 4; ++i) packet.words[i] = smaller(content.words[i], kSentinel - 1);
  }
  Packet packet;
};

struct Nothing {
  TRTAR_FN void operator()() const {}
};

template <typename Call>
class LamportBuffer {
 public:
  using Row = Packet[Call::kWidth];

  TRTAR_FN LamportBuffer(Call& call, uint32_t slots_per_rank)
      : call_(call),
        slots_(slots_per_rank * call.world_size()),
        first_(call.worker() * threads() + thread()),
        bank_(Call::kOnePass ? 0 : first_bank()) {}

  // Runs `body(round)` for each round, of which there is at least one.
  //
  // Round r + 2 reuses the bank of round r, so this block's sentinels must be back in place before
  // a peer writes there again. A peer starts round r + 2 only after it has received what this block
  // sent in round r + 1, directly or around the ring. The fence makes the sentinels of round r
  // visible before that is sent. A call of two rounds reuses no bank, and needs no fence.
  template <typename Body>
  TRTAR_FN void each_round(Body body) {
    for (uint32_t round = 0;;) {
      body(round);
      if (Call::kOnePass || ++round >= call_.args.rounds) return;
      const uint32_t bank_packets = call_.args.group.lamport_bank_packets;
      bank_ += round % 2 ? bank_packets : -bank_packets;
      if (call_.args.rounds == 2) continue;
      block_sync();
      if (thread() == 0) fence_system();
      block_sync();
    }
  }

  // Runs `body(offset)` for this thread's offsets of the span.
  template <typename Body>
  TRTAR_FN void each_offset(Body body) const {
    if constexpr (Call::kOnePass) {
      body(first_);
    } else {
      TRTAR_NO_UNROLL
      for (uint32_t at = first_; at < call_.args.span; at += call_.workers() * threads()) body(at);
    }
  }

  // Sends to slot `first_slot + rank` of the rank `distance` places on, where `rank` is this one.
  TRTAR_FN void send(uint32_t distance, uint32_t first_slot, uint32_t at,
                     const Sanitised& sanitised) const {
    Packet* own = locate(distance, at, call_.rank());
    store_system_if(call_.healthy, own + first_slot * TRTAR_SPAN_GRANULE, sanitised.packet);
  }

  TRTAR_FN void send_to_all(uint32_t first_slot, uint32_t at, const Sanitised& sanitised) const {
    call_.each(1, [&](uint32_t distance) { send(distance, first_slot, at, sanitised); });
  }

  // Sends to that slot of the next rank.
  TRTAR_FN void pass_on(uint32_t slot, uint32_t at, const Sanitised& sanitised) const {
    store_system_if(call_.healthy, locate(1, at) + slot * TRTAR_SPAN_GRANULE, sanitised.packet);
  }

  // What rank p has sent with `first_slot` s arrives in slot s + p. `peer` only names whom to blame
  // if nothing comes.
  TRTAR_FN Packet receive(uint32_t peer, uint32_t slot, uint32_t at) {
    Packet* from = local_slot(slot, at);
    Packet packet;
    auto ready = [&] { return largest_word(packet = load_system(from)) != kSentinel; };
    if (!call_.wait_for(peer, ready)) packet = poison();
    store_system(from, poison());
    return packet;
  }

  // Waits for a packet, and leaves it in its slot to be received later.
  TRTAR_FN void await(uint32_t peer, uint32_t slot, uint32_t at) {
    const Packet* from = local_slot(slot, at);
    call_.wait_for(peer, [&] { return largest_word(load_system(from)) != kSentinel; });
  }

  // Fills `row[rank]` from slot `first_slot + rank` for every peer, and with `own` for this rank.
  // All loads are in flight at once. In a failed call the row keeps its sentinels, which are NaN.
  // `use()` runs before the sentinels are restored, so that its stores do not queue behind theirs.
  template <typename Use = Nothing>
  TRTAR_FN void receive_from_all(uint32_t first_slot, uint32_t at, Sanitised own, Row& row,
                                 Use use = {}) {
    Packet* slots = local_slot(first_slot, at);
    auto reset = [&] {
      call_.each(0, [&](uint32_t rank) {
        TRTAR_UNROLL
        for (int i = 0; i < 4; ++i) row[rank].words[i] = own.packet.words[i] | ~ones_if_own(rank);
      });
    };
    auto ready = [&] {
      call_.each(0, [&](uint32_t rank) {
        load_system_if(call_.healthy & (largest_word(row[rank]) == kSentinel),
                       slots + rank * TRTAR_SPAN_GRANULE, row[rank]);
      });
      uint32_t largest = 0;
      call_.each(0, [&](uint32_t rank) { largest = larger(largest, largest_word(row[rank])); });
      return largest != kSentinel;
    };
    auto late = [&] {
      uint32_t found = 0;
      own.packet = {};
      call_.each(0, [&](uint32_t rank) {
        if (largest_word(row[rank]) == kSentinel) found = rank;
        // `reset` needs `own` again. Recovering it from the row frees its registers while polling.
        TRTAR_UNROLL
        for (int i = 0; i < 4; ++i) own.packet.words[i] |= row[rank].words[i] & ones_if_own(rank);
      });
      return found;
    };
    call_.wait(reset, ready, late);
    use();
    call_.each(1, [&](uint32_t distance) {
      store_system(slots + call_.rank_at(distance) * TRTAR_SPAN_GRANULE, poison());
    });
  }

  // Sends `own` to every peer, for `gather`. Packets that are not summed need not be in rank order,
  // so these go to slot `first_slot + distance`, by the receiver's distance to the sender. No rank
  // then has to leave out a slot that is known only at run time.
  TRTAR_FN void share(uint32_t first_slot, uint32_t at, const Sanitised& own) const {
    call_.each(1, [&](uint32_t distance) {
      const uint32_t slot = first_slot + call_.world_size() - distance;
      store_system_if(call_.healthy, locate(distance, at) + slot * TRTAR_SPAN_GRANULE, own.packet);
    });
  }

  // Calls `use(distance, packet)` with what each peer has shared.
  template <typename Use>
  TRTAR_FN void gather(uint32_t first_slot, uint32_t at, Use use) {
    Packet* slots = local_slot(first_slot, at);
    Row row;
    auto each_peer = [&](auto body) { call_.each(1, body); };
    auto missing = [&](uint32_t i) { return largest_word(row[i]) == kSentinel; };
    auto reset = [&] { each_peer([&](uint32_t i) { row[i] = poison(); }); };
    auto ready = [&] {
      each_peer([&](uint32_t i) {
        load_system_if(call_.healthy & missing(i), slots + i * TRTAR_SPAN_GRANULE, row[i]);
      });
      uint32_t largest = 0;
      each_peer([&](uint32_t i) { largest = larger(largest, largest_word(row[i])); });
      return largest != kSentinel;
    };
    auto late = [&] {
      uint32_t found = 0;
      each_peer([&](uint32_t i) { found = missing(i) ? i : found; });
      return call_.rank_at(found);
    };
    call_.wait(reset, ready, late);
    each_peer([&](uint32_t i) { use(i, row[i]); });
    each_peer([&](uint32_t i) { store_system(slots + i * TRTAR_SPAN_GRANULE, poison()); });
  }

 private:
  // Selects by mask. The compiler would turn an `if` into a variable index, which moves the row
  // from registers to the stack.
  TRTAR_FN uint32_t ones_if_own(uint32_t rank) const { return rank == call_.rank() ? ~0u : 0; }

  TRTAR_FN uint32_t first_bank() const {
    return call_.epoch % 2 * 2 * call_.args.group.lamport_bank_packets;
  }

  // A slot of an offset. A call of one pass learns its epoch only after this buffer is made.
  TRTAR_FN Packet* locate(uint32_t distance, uint32_t at, uint32_t slot = 0) const {
    const uint32_t within = at % TRTAR_SPAN_GRANULE, bank = Call::kOnePass ? first_bank() : bank_;
    return static_cast<Packet*>(call_.args.group.lamport[distance]) +
           ((at - within) * slots_ + within + slot * TRTAR_SPAN_GRANULE + bank);
  }

  TRTAR_FN Packet* local_slot(uint32_t slot, uint32_t at) const {
    return locate(0, at) + slot * TRTAR_SPAN_GRANULE;
  }

  Call& call_;
  const uint32_t slots_, first_;
  uint32_t bank_;
};

}  // namespace trtar
