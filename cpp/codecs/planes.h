// Where a codec that compresses puts a group of 32 elements, which is four packets of the tensor.
//
// A group has room for four packets and a 16-bit trailer, and only the bytes that it uses cross the
// link. A warp's 32 groups are interleaved in planes, one for each of those five parts, so that
// every access of the warp is to consecutive bytes.
#pragma once

#include "codecs/plain.h"

namespace trtar {

constexpr uint32_t kGroupPackets = TRTAR_CODEC_PACKETS, kGroupElements = 8 * kGroupPackets;
constexpr uint32_t kPlanePackets = TRTAR_TILE_GRANULE / kGroupPackets;

using ElementGroup = Packets<kGroupPackets>;

// The word with the elements 2 i and 2 i + 1.
TRTAR_FN uint32_t word_of(const ElementGroup& group, uint32_t i) {
  return group.packets[i / 4].words[i % 4];
}

TRTAR_FN uint32_t& word_of(ElementGroup& group, uint32_t i) {
  return group.packets[i / 4].words[i % 4];
}

TRTAR_FN uint32_t element_of(const ElementGroup& group, uint32_t i) {
  return word_of(group, i / 2) >> i % 2 * 16 & 0xffff;
}

struct Planes {
  static TRTAR_FN uint32_t slot_of(uint32_t at) {
    return at / TRTAR_TILE_GRANULE * TRTAR_CODEC_PLANES * kPlanePackets + lane_of(at);
  }

  static TRTAR_FN Packet* plane(Packet* slot, uint32_t i) { return slot + i * kPlanePackets; }

  static TRTAR_FN uint16_t* trailer(Packet* slot, uint32_t at) {
    return reinterpret_cast<uint16_t*>(plane(slot, kGroupPackets) - lane_of(at)) + lane_of(at);
  }

 private:
  static TRTAR_FN uint32_t lane_of(uint32_t at) { return at % TRTAR_TILE_GRANULE / kGroupPackets; }
};

}  // namespace trtar
