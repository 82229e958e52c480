// Where a codec that compresses puts a block of 32 elements, which is four packets of the tensor.
//
// A block has room for four packets and a 16-bit tag, and only the bytes that it uses cross the
// link. A warp's 32 blocks are interleaved in planes, one for each of those five parts, so that
// every access of the warp is to consecutive bytes.
#pragma once

#include "codecs/plain.h"

namespace trtar {

constexpr uint32_t kBlockPackets = TRTAR_CODEC_PACKETS, kBlockElements = 8 * kBlockPackets;
constexpr uint32_t kPlanePackets = TRTAR_TILE_GRANULE / kBlockPackets;

using CodecBlock = Packets<kBlockPackets>;

// The word with the elements 2 i and 2 i + 1.
TRTAR_FN uint32_t word_of(const CodecBlock& block, uint32_t i) {
  return block.packets[i / 4].words[i % 4];
}

TRTAR_FN uint32_t& word_of(CodecBlock& block, uint32_t i) {
  return block.packets[i / 4].words[i % 4];
}

TRTAR_FN uint32_t element_of(const CodecBlock& block, uint32_t i) {
  return word_of(block, i / 2) >> i % 2 * 16 & 0xffff;
}

struct Planes {
  static TRTAR_FN uint32_t slot_of(uint32_t at) {
    return at / TRTAR_TILE_GRANULE * TRTAR_CODEC_PLANES * kPlanePackets + lane_of(at);
  }

  static TRTAR_FN Packet* plane(Packet* slot, uint32_t i) { return slot + i * kPlanePackets; }

  static TRTAR_FN uint16_t* tag(Packet* slot, uint32_t at) {
    return reinterpret_cast<uint16_t*>(plane(slot, kBlockPackets) - lane_of(at)) + lane_of(at);
  }

 private:
  static TRTAR_FN uint32_t lane_of(uint32_t at) { return at % TRTAR_TILE_GRANULE / kBlockPackets; }
};

}  // namespace trtar
