// A 16-bit type in 8.5 bits. The trailer is the group's largest magnitude, and planes 0 and 1 hold
// each element in 127ths of that, rounded to nearest.
//
// A group with an infinity or a NaN has no such scale, and the scale of a very small one would be
// subnormal in float32. Those go uncompressed, in four planes. The receiver tells by the trailer.
#pragma once

#include <cmath>

#include "codecs/planes.h"

namespace trtar {

template <typename T>
struct Int8 : Planes {
  static constexpr uint32_t kPackets = kGroupPackets;
  static constexpr auto kCounter = &trtar_state::int8_calls;

  struct Held {
    ElementGroup planes;
    uint32_t largest;
  };

  static TRTAR_FN Held hold(const ElementGroup& group) {
    Held held{group, 0};
    unrolled<kGroupElements>(
        [&](uint32_t i) { held.largest = larger(held.largest, element_of(group, i) & 0x7fff); });
    if (is_plain(held)) return held;
    const float inverse = held.largest ? kLevels / widen<T>(held.largest) : 0;
    unrolled<kGroupElements / 4>([&](uint32_t word) {
      uint32_t bytes = 0;
      unrolled<4>([&](uint32_t i) {
        // The last place of 1.5 x 2^23 is 1, so adding it leaves the integer in the lowest bits.
        const float rounded = fmaf(widen<T>(element_of(group, 4 * word + i)), inverse, 0x1.8p23f);
        bytes |= (as_bits(rounded) & 0xff) << 8 * i;
      });
      word_of(held.planes, word) = bytes;
    });
    return held;
  }

  static TRTAR_FN Widened<T> widened(const Held& held, uint32_t packet) {
    Widened<T> wide(held.planes.packets[packet]);
    if (is_plain(held)) return wide;
    const float step = widen<T>(held.largest) * (1 / kLevels);
    unrolled<8>([&](uint32_t i) {
      wide.values[i] = step * int8_t(word_of(held.planes, 2 * packet + i / 4) >> i % 4 * 8);
    });
    return wide;
  }

  static TRTAR_FN Packet packet(const Held& held, uint32_t i) { return widened(held, i).rounded(); }

  static TRTAR_FN void store(Packet* slot, uint32_t at, const Held& held) {
    store_system(trailer(slot, at), uint16_t(held.largest));
    unrolled<kPackets>([&](uint32_t i) {
      store_system_if(i < 2 || is_plain(held), plane(slot, i), held.planes.packets[i]);
    });
  }

  static TRTAR_FN void load_if(bool wanted, Packet* slot, uint32_t at, Held& held) {
    if (!wanted) return;
    held.largest = load_system(trailer(slot, at));
    unrolled<kPackets>([&](uint32_t i) {
      load_system_if(i < 2 || is_plain(held), plane(slot, i), held.planes.packets[i]);
    });
  }

 private:
  static constexpr float kLevels = 127;

  static TRTAR_FN bool is_plain(const Held& held) {
    const float largest = widen<T>(held.largest);
    return !(largest == 0 || (largest >= 0x1p-119f && largest < INFINITY));
  }
};

}  // namespace trtar
