// Views of a caller's buffer as an array of packets. Past its end, loads give zeros and stores are
// dropped, so algorithms need no bounds checks of their own.
#pragma once

#include "platform/platform.h"

namespace trtar {

// The usual case: aligned to a packet, a whole number of packets long, and under 32 GiB, so that 32
// bits index it.
template <bool kStreaming>
class WholeTensor {
 public:
  using Index = uint32_t;

  TRTAR_FN WholeTensor(const void* data, uint64_t bytes)
      : packets_(static_cast<Packet*>(const_cast<void*>(data))), count_(bytes / sizeof(Packet)) {}

  TRTAR_FN bool has(Index index) const { return index < count_; }

  TRTAR_FN Packet load(Index index) const { return load_if(true, index); }

  TRTAR_FN Packet load_if(bool wanted, Index index) const {
    return wanted & has(index) ? load_tensor<kStreaming>(packets_ + index) : Packet{};
  }

  TRTAR_FN void store(Index index, const Packet& p) const {
    if (has(index)) store_tensor<kStreaming>(packets_ + index, p);
  }

 private:
  Packet* packets_;
  Index count_;
};

// Aligned only to a `Piece`, and of any length. Pieces are shifted through a packet, since indexing
// one by a variable would move it from registers to the stack.
template <typename Piece>
class RaggedTensor {
 public:
  using Index = uint64_t;

  TRTAR_FN RaggedTensor(const void* data, uint64_t bytes)
      : data_(static_cast<char*>(const_cast<void*>(data))),
        bytes_(bytes),
        whole_packets_(
            reinterpret_cast<uintptr_t>(data) % sizeof(Packet) ? 0 : bytes / sizeof(Packet)) {}

  TRTAR_FN bool has(uint64_t index) const { return index * sizeof(Packet) < bytes_; }

  TRTAR_FN Packet load(uint64_t index) const {
    if (__builtin_expect(index < whole_packets_, 1)) return load_tensor<false>(packets() + index);
    Packet p{};
    TRTAR_NO_UNROLL
    for (int i = pieces_in(index) - 1; i >= 0; --i) {
      TRTAR_UNROLL
      for (int w = 3; w > 0; --w) p.words[w] = p.words[w] << kBits | p.words[w - 1] >> (32 - kBits);
      p.words[0] = p.words[0] << kBits | pieces(index)[i];
    }
    return p;
  }

  TRTAR_FN Packet load_if(bool wanted, Index index) const {
    return wanted ? load(index) : Packet{};
  }

  TRTAR_FN void store(uint64_t index, Packet p) const {
    if (__builtin_expect(index < whole_packets_, 1))
      return store_tensor<false>(packets() + index, p);
    TRTAR_NO_UNROLL
    for (int i = 0, end = pieces_in(index); i < end; ++i) {
      pieces(index)[i] = static_cast<Piece>(p.words[0]);
      TRTAR_UNROLL
      for (int w = 0; w < 3; ++w) p.words[w] = p.words[w] >> kBits | p.words[w + 1] << (32 - kBits);
      p.words[3] >>= kBits;
    }
  }

 private:
  static constexpr int kBits = 8 * sizeof(Piece);

  TRTAR_FN Packet* packets() const { return reinterpret_cast<Packet*>(data_); }

  TRTAR_FN Piece* pieces(uint64_t index) const {
    return reinterpret_cast<Piece*>(data_ + index * sizeof(Packet));
  }

  TRTAR_FN int pieces_in(uint64_t index) const {
    uint64_t start = index * sizeof(Packet);
    if (start >= bytes_) return 0;
    return (bytes_ - start < sizeof(Packet) ? bytes_ - start : sizeof(Packet)) / sizeof(Piece);
  }

  char* data_;
  uint64_t bytes_;
  uint64_t whole_packets_;
};

// Every type that can be summed is aligned to two bytes.
using AnyTensor = RaggedTensor<uint16_t>;

}  // namespace trtar
