// All-gather, reduce-scatter and all-to-all. In each, a rank sends one shard to every peer and gets
// one from each: one trip, and no byte twice over a link. What it gets it sums, or, if the type is
// `Bytes`, lays side by side.
#pragma once

#include "protocol/lamport.h"
#include "protocol/staging.h"
#include "protocol/sum.h"

namespace trtar {

struct Bytes {};

template <typename T>
constexpr bool kCopies = std::is_same_v<T, Bytes>;

// A shard is a rank's piece of every row. One thread reads and then writes a spot of all shards, so
// the output may lie over the input.
template <typename T, typename Call>
class Shards {
 public:
  using Index = typename Call::Index;
  using Row = Packet[Call::kWidth];

  struct Spot {
    Index row, column;
  };

  TRTAR_FN Shards(Call& call, const trtar_exchange_args& args) : call_(call), args_(args) {}

  // One past the last row's end is in that row, where loads give zeros and stores vanish.
  TRTAR_FN Spot spot(Index round, uint32_t at) const {
    const Index index = round * call_.args.span + at, last = args_.rows - 1;
    if (last == 0) return {0, index};
    const Index packets = (args_.piece_bytes - 1) / sizeof(Packet) + 1;
    const Index row = index / packets < last ? index / packets : last;
    return {row, index - row * packets};
  }

  TRTAR_FN Packet load_for(uint32_t rank, Spot spot) const {
    const Index piece = gathers() ? spot.row : spot.row * call_.world_size() + rank;
    return piece_of(call_.args.input, piece).load(spot.column);
  }

  // By distance.
  TRTAR_FN void load_for_peers(Spot spot, Row& row) const {
    if (gathers()) {
      const Packet own = load_for(0, spot);
      call_.each(1, [&](uint32_t distance) { row[distance] = own; });
    } else {
      call_.each(
          1, [&](uint32_t distance) { row[distance] = load_for(call_.rank_at(distance), spot); });
    }
  }

  TRTAR_FN void store_from(uint32_t rank, Spot spot, const Packet& packet) const {
    output_from(rank, spot).store(spot.column, packet);
  }

  // In what this thread has stored there.
  TRTAR_FN void set_bits(uint32_t rank, Spot spot, Packet bits) const {
    const Packet stored = output_from(rank, spot).load(spot.column);
    unrolled<4>([&](uint32_t i) { bits.words[i] |= stored.words[i]; });
    store_from(rank, spot, bits);
  }

  // By rank.
  TRTAR_FN void store(Spot spot, const Row& row) const {
    if constexpr (kCopies<T>) {
      call_.each(0, [&](uint32_t rank) { store_from(rank, spot, row[rank]); });
    } else {
      piece_of(call_.args.output, spot.row).store(spot.column, sum<T>(row, call_.world_size()));
    }
  }

 private:
  using Tensor =
      std::conditional_t<kCopies<T> && !Call::kWhole, RaggedTensor<uint8_t>, typename Call::Tensor>;

  TRTAR_FN bool gathers() const { return kCopies<T> && args_.gathers; }

  TRTAR_FN Tensor piece_of(const void* tensor, Index piece) const {
    return {static_cast<const char*>(tensor) + piece * args_.piece_bytes, args_.piece_bytes};
  }

  TRTAR_FN Tensor output_from(uint32_t rank, Spot spot) const {
    return piece_of(call_.args.output, spot.row * call_.world_size() + rank);
  }

  Call& call_;
  const trtar_exchange_args& args_;
};

// Slot r holds rank r's packets. A sanitised packet cannot tell the two largest words apart, and a
// copy must. So one that holds such a word has a escape packet in slot N + r: the lowest bit of
// each word.
template <typename T>
struct LamportExchange {
  static constexpr bool kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_exchange_args& args) {
    const Shards<T, Call> shards(call, args);
    const uint32_t world_size = call.world_size();
    LamportBuffer lamport(call, 2 * world_size);
    call.begin();

    lamport.each_round([&](uint32_t round) {
      Packet row[Call::kWidth], own;
      lamport.each_offset([&](uint32_t at) {
        shards.load_for_peers(shards.spot(round, at), row);
        if (Call::kOnePass) own = shards.load_for(call.rank(), shards.spot(round, at));
        call.check_health();
        call.each(1, [&](uint32_t distance) {
          const Sanitised sanitised(row[distance]);
          lamport.send(distance, 0, at, sanitised);
          if (has_escape(sanitised.packet)) {
            lamport.send(distance, world_size, at, Sanitised(lowest_bits(row[distance])));
          }
        });
      });
      lamport.each_offset([&](uint32_t at) {
        const auto spot = shards.spot(round, at);
        if (!Call::kOnePass) own = shards.load_for(call.rank(), spot);
        if constexpr (kCopies<T>) {
          shards.store_from(call.rank(), spot, own);
          lamport.receive_from_all(0, at, Sanitised({}), row);
          if (!Call::kOnePass) pdl_trigger();
          uint32_t unfinished = 0;
          call.each(0, [&](uint32_t rank) {
            if (rank != call.rank()) shards.store_from(rank, spot, row[rank]);
            unfinished |= has_escape(row[rank]) << rank;
          });
          TRTAR_NO_UNROLL
          for (uint32_t rank = 0; unfinished >> rank; ++rank) {
            if (unfinished >> rank & 1)
              shards.set_bits(rank, spot, lamport.receive(rank, world_size + rank, at));
          }
        } else {
          lamport.receive_from_all(0, at, Sanitised(own), row);
          if (!Call::kOnePass) pdl_trigger();
          shards.store(spot, row);
        }
      });
    });
  }

 private:
  static TRTAR_FN bool has_escape(const Packet& sanitised) {
    return kCopies<T> && largest_word(sanitised) == kSentinel - 1;
  }

  static TRTAR_FN Packet lowest_bits(const Packet& p) {
    return {{p.words[0] & 1, p.words[1] & 1, p.words[2] & 1, p.words[3] & 1}};
  }
};

// For large tensors. A peer may start its next call, and so write to staging again, as soon as it
// has ended this one. So a last barrier follows the last read.
template <typename T>
struct StagedExchange {
  static constexpr bool kHasOnePass = false;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_exchange_args& args) {
    using Row = Packet[Call::kWidth];
    const Shards<T, Call> shards(call, args);
    call.begin();
    call.check_health();
    Barrier barrier(call);

    for (uint32_t round = 0; round < call.args.rounds; ++round) {
      each_batch(
          call, [&](uint32_t at, Row& row) { shards.load_for_peers(shards.spot(round, at), row); },
          [&](uint32_t at, Row& row) {
            call.each(1, [&](uint32_t distance) {
              if (call.healthy)
                store_system(staged(call, distance, round, call.rank(), at), row[distance]);
            });
          });
      barrier.sync();
      each_batch(
          call,
          [&](uint32_t at, Row& row) {
            call.each(0, [&](uint32_t rank) {
              const bool own = rank == call.rank();
              row[rank] = own ? shards.load_for(rank, shards.spot(round, at)) : poison();
              load_system_if(!own & call.healthy, staged(call, 0, round, rank, at), row[rank]);
            });
          },
          [&](uint32_t at, Row& row) {
            shards.store(shards.spot(round, at), row);
            call.each(1, [&](uint32_t distance) {
              discard(staged(call, 0, round, call.rank_at(distance), at));
            });
          });
    }
    pdl_trigger();
    barrier.sync();
  }
};

}  // namespace trtar
