// bfloat16 in 12 bits. Neighbouring activations have similar exponents, so each exponent is sent as
// its distance from a base that the group shares.
//
// Planes 0 and 1 hold the signs and the fractions. Each word of plane 2 holds the eight exponents
// of a packet as digits of radix 13, which take under 30 bits, and above them two bits of the base.
// Digit 0 is for the exponent 0, since sums cancel to zero now and then. The others are for the 12
// exponents above the base.
//
// A group with any other exponent escapes: planes 2 and 3 then hold its exponents as they are.
// Three bits of the first word are set to say so, which no eight digits do, and the trailer keeps
// what they were. So any bytes survive, and cost at most 1/32 more than they would plain.
#pragma once

#include "codecs/planes.h"

namespace trtar {

template <typename T>
struct Lossless : Exact<T, kGroupPackets>, Planes {
  static constexpr auto kCounter = &trtar_state::lossless_calls;

  static TRTAR_FN void store(Packet* slot, uint32_t at, const ElementGroup& group) {
    unrolled<2>([&](uint32_t half) {
      store_system(plane(slot, half), bytes_of(group, half, [](uint32_t word) {
                     return (word >> 8 & 0x00800080) | (word & 0x007f007f);
                   }));
    });

    auto exponent = [&](uint32_t i) { return element_of(group, i) >> 7 & 0xff; };
    uint32_t largest = kRadix - 1;
    unrolled<kGroupElements>([&](uint32_t i) { largest = larger(largest, exponent(i)); });
    const uint32_t base = largest - (kRadix - 1);
    bool fits = true;
    Packet coded;
    unrolled<4>([&](uint32_t packet) {
      uint32_t digits = 0;
      unrolled<8>([&](uint32_t i) {
        const uint32_t own = exponent(8 * packet + 7 - i);
        fits &= (own == 0) | (own > base);
        digits = digits * kRadix + (own > base ? own - base : 0);
      });
      coded.words[packet] = base >> 2 * packet << kBaseAt | digits;
    });

    if (!fits) {
      auto exponents = [](uint32_t word) { return word >> 7 & 0x00ff00ff; };
      coded = bytes_of(group, 0, exponents);
      store_system(plane(slot, 3), bytes_of(group, 1, exponents));
      store_system(trailer(slot, at), uint16_t((coded.words[0] & kEscape) >> 16));
      coded.words[0] |= kEscape;
    }
    store_system(plane(slot, 2), coded);
  }

  static TRTAR_FN void load_if(bool wanted, Packet* slot, uint32_t at, ElementGroup& group) {
    if (!wanted) return;
    const Packet rest[2] = {load_system(plane(slot, 0)), load_system(plane(slot, 1))};
    const Packet coded = load_system(plane(slot, 2));

    if ((coded.words[0] & kEscape) == kEscape) {
      Packet exponents[2] = {coded, load_system(plane(slot, 3))};
      exponents[0].words[0] ^= kEscape ^ uint32_t{load_system(trailer(slot, at))} << 16;
      unrolled<kWords>([&](uint32_t i) { word_of(group, i) = pair_of(exponents, i) << 7; });
    } else {
      uint32_t base = 0;
      unrolled<4>([&](uint32_t packet) { base |= coded.words[packet] >> kBaseAt << 2 * packet; });
      unrolled<4>([&](uint32_t packet) {
        uint32_t digits = coded.words[packet] % (1u << kBaseAt);
        auto next = [&] {
          const uint32_t digit = digits % kRadix;
          digits /= kRadix;
          return digit ? base + digit : 0;
        };
        unrolled<4>([&](uint32_t i) {
          const uint32_t lower = next();
          group.packets[packet].words[i] = (next() << 16 | lower) << 7;
        });
      });
    }
    unrolled<kWords>([&](uint32_t i) {
      const uint32_t pair = pair_of(rest, i);
      word_of(group, i) |= (pair & 0x00800080) << 8 | (pair & 0x007f007f);
    });
  }

 private:
  static constexpr uint32_t kRadix = 13, kBaseAt = 30, kEscape = 7 << 27;
  static constexpr uint32_t kWords = kGroupElements / 2,
                            kFourDigits = kRadix * kRadix * kRadix * kRadix;
  static_assert(kFourDigits * kFourDigits <= kEscape);

  // A byte of each element in one half of the group. `pair(word)` has those of a word in its bytes
  // 0 and 2.
  template <typename PairOf>
  static TRTAR_FN Packet bytes_of(const ElementGroup& group, uint32_t half, PairOf pair) {
    Packet bytes;
    unrolled<4>([&](uint32_t i) {
      const uint32_t first = 8 * half + 2 * i;
      bytes.words[i] = pair(word_of(group, first)) | pair(word_of(group, first + 1)) << 8;
    });
    return bytes;
  }

  // The inverse, for one word of the group.
  static TRTAR_FN uint32_t pair_of(const Packet (&halves)[2], uint32_t word) {
    return halves[word / 8].words[word / 2 % 4] >> word % 2 * 8 & 0x00ff00ff;
  }
};

}  // namespace trtar
