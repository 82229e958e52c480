// A codec says in what form data lies in staging, and so how many bytes cross the link. This one
// leaves packets as they are, and shows what every codec has.
#pragma once

#include "protocol/call.h"
#include "protocol/sum.h"

namespace trtar {

// Consecutive packets of a tensor, which one thread encodes together.
template <uint32_t kCount>
struct Packets {
  template <typename PacketAt>
  static TRTAR_FN Packets of(PacketAt packet_at) {
    Packets made;
    unrolled<kCount>([&](uint32_t i) { made.packets[i] = packet_at(i); });
    return made;
  }

  Packet packets[kCount];
};

// What the codecs share that keep every bit. `Held` is what a thread has in registers: the values
// that the receiver will get, in any form.
template <typename T, uint32_t kCount>
struct Exact {
  static constexpr uint32_t kPackets = kCount;
  using Held = Packets<kCount>;

  static TRTAR_FN Held hold(const Packets<kCount>& packets) { return packets; }
  static TRTAR_FN Packet packet(const Held& held, uint32_t i) { return held.packets[i]; }
  static TRTAR_FN auto widened(const Held& held, uint32_t i) { return Widened<T>(held.packets[i]); }
};

// `at` is an offset of the span, and `slot` lies `slot_of(at)` packets into a place of the staging.
template <typename T>
struct Plain : Exact<T, 1> {
  static TRTAR_FN uint32_t slot_of(uint32_t at) { return at; }

  static TRTAR_FN void store(Packet* slot, uint32_t /*at*/, const Packets<1>& held) {
    store_system(slot, held.packets[0]);
  }

  static TRTAR_FN void load_if(bool wanted, Packet* slot, uint32_t /*at*/, Packets<1>& held) {
    load_system_if(wanted, slot, held.packets[0]);
  }
};

}  // namespace trtar
