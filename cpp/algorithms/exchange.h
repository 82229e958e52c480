// The exchanges: all-gather, reduce-scatter and all-to-all. In each, a rank sends one shard to
// every peer and receives one from each, in one trip. It sums what it receives or, if the type is
// `Bytes`, stores the shards side by side.
#pragma once

#include "protocol/lamport.h"
#include "protocol/staging.h"
#include "protocol/sum.h"

namespace trtar {

struct Bytes {};

template <typename T>
constexpr bool kCopies = std::is_same_v<T, Bytes>;

// Addresses the shards of the input and the output, where a shard is one rank's piece of every row.
// One thread reads a position in all input shards before it writes that position in any output
// shard, so the call may run in place.
template <typename T, typename Call>
class Shards {
 public:
  using Index = typename Call::Index;
  using Row = Packet[Call::kWidth];

  struct Position {
    Index row, column;
  };

  TRTAR_FN Shards(Call& call, const trtar_exchange_args& args) : call_(call), args_(args) {}

  // An index past the end maps into the last row, beyond its end, where loads give zeros and stores
  // are dropped.
  TRTAR_FN Position position(Index round, uint32_t at) const {
    const Index index = round * call_.args.span + at, last = args_.rows - 1;
    if (last == 0) return {0, index};
    const Index packets = (args_.piece_bytes - 1) / sizeof(Packet) + 1;
    const Index row = index / packets < last ? index / packets : last;
    return {row, index - row * packets};
  }

  TRTAR_FN Packet load_for(uint32_t rank, Position position) const {
    const Index piece = gathers() ? position.row : position.row * call_.world_size() + rank;
    return piece_of(call_.args.input, piece).load(position.column);
  }

  // `row` is indexed by distance round the ring.
  TRTAR_FN void load_for_peers(Position position, Row& row) const {
    if (gathers()) {
      const Packet own = load_for(0, position);
      call_.each(1, [&](uint32_t distance) { row[distance] = own; });
    } else {
      call_.each(1, [&](uint32_t distance) {
        row[distance] = load_for(call_.rank_at(distance), position);
      });
    }
  }

  TRTAR_FN void store_from(uint32_t rank, Position position, const Packet& packet) const {
    output_from(rank, position).store(position.column, packet);
  }

  // ORs `bits` into the packet that this thread has stored there.
  TRTAR_FN void set_bits(uint32_t rank, Position position, Packet bits) const {
    const Packet stored = output_from(rank, position).load(position.column);
    unrolled<4>([&](uint32_t i) { bits.words[i] |= stored.words[i]; });
    store_from(rank, position, bits);
  }

  // `row` is indexed by rank.
  TRTAR_FN void store(Position position, const Row& row) const {
    if constexpr (kCopies<T>) {
      call_.each(0, [&](uint32_t rank) { store_from(rank, position, row[rank]); });
    } else {
      store_sum(position, sum<T>(row, call_.world_size()));
    }
  }

  TRTAR_FN void store_sum(Position position, const Packet& total) const {
    piece_of(call_.args.output, position.row).store(position.column, total);
  }

  TRTAR_FN bool gathers() const { return kCopies<T> && args_.gathers; }

 private:
  using Tensor =
      std::conditional_t<kCopies<T> && !Call::kWhole, RaggedTensor<uint8_t>, typename Call::Tensor>;

  TRTAR_FN Tensor piece_of(const void* tensor, Index piece) const {
    return {static_cast<const char*>(tensor) + piece * args_.piece_bytes, args_.piece_bytes};
  }

  TRTAR_FN Tensor output_from(uint32_t rank, Position position) const {
    return piece_of(call_.args.output, position.row * call_.world_size() + rank);
  }

  Call& call_;
  const trtar_exchange_args& args_;
};

// Slot r holds rank r's packets. Sanitising sends both 0xffffffff and 0xfffffffe as the latter,
// which does not change a sum, but a copy must keep every bit. So a packet with such a word is
// followed by an escape packet in slot N + r, which holds the lowest bit of each original word.
template <typename T>
struct LamportExchange : Collective {
  static constexpr uint32_t kSlotsPerRank = 2;
  static constexpr bool kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_exchange_args& args) {
    const Shards<T, Call> shards(call, args);
    const uint32_t world_size = call.world_size();
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    lamport.each_round([&](uint32_t round) {
      Packet row[Call::kWidth], own;
      lamport.each_offset([&](uint32_t at) {
        shards.load_for_peers(shards.position(round, at), row);
        if (Call::kOnePass) own = shards.load_for(call.rank(), shards.position(round, at));
        call.clear_to_send();
        call.each(1, [&](uint32_t distance) {
          const Sanitised sanitised(row[distance]);
          lamport.send(distance, 0, at, sanitised);
          if (has_escape(sanitised.packet)) {
            lamport.send(distance, world_size, at, Sanitised(lowest_bits(row[distance])));
          }
        });
      });
      lamport.each_offset([&](uint32_t at) {
        const auto position = shards.position(round, at);
        if (!Call::kOnePass) own = shards.load_for(call.rank(), position);
        if constexpr (kCopies<T>) {
          shards.store_from(call.rank(), position, own);
          uint32_t unfinished = 0;
          lamport.receive_from_all(0, at, Sanitised({}), row, [&] {
            if (!Call::kOnePass) pdl_trigger();
            call.each(0, [&](uint32_t rank) {
              if (rank != call.rank()) shards.store_from(rank, position, row[rank]);
              unfinished |= has_escape(row[rank]) << rank;
            });
          });
          TRTAR_NO_UNROLL
          for (uint32_t rank = 0; unfinished >> rank; ++rank) {
            if (unfinished >> rank & 1)
              shards.set_bits(rank, position, lamport.receive(rank, world_size + rank, at));
          }
        } else {
          lamport.receive_from_all(0, at, Sanitised(own), row, [&] {
            if (!Call::kOnePass) pdl_trigger();
            shards.store(position, row);
          });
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

// For large tensors. A peer may start its next call, and write to this rank's staging, as soon as
// it has ended this one. So a closing barrier follows the last read.
//
// Host memory is as far from the reader as from the writer. So an all-gather there writes only the
// copy for the next rank, and all peers read that one.
template <typename T, typename Codec = Plain<T>>
struct StagedExchange : Collective {
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_exchange_args& args) {
    using Held = typename Codec::Held;
    const Shards<T, Call> shards(call, args);
    const bool one_copy = shards.gathers() && call.args.group.in_host_memory;
    auto holder_of = [&](uint32_t sender) {
      return one_copy ? (call.distance_to(sender) + 1) % call.world_size() : 0;
    };
    call.begin();
    call.clear_to_send();
    count_call<Codec>(call);
    Barrier barrier(call);

    for (uint32_t round = 0; round < call.args.rounds; ++round) {
      const Staging<Codec, Call> staging{call, round};
      // A position takes a division, so a plain row finds it once for all ranks.
      auto loader = [&](uint32_t at) {
        typename Shards<T, Call>::Position positions[Codec::kPackets];
        unrolled<Codec::kPackets>(
            [&](uint32_t i) { positions[i] = shards.position(round, at + i); });
        return [&shards, positions](uint32_t rank) {
          return hold<Codec>([&](uint32_t i) { return shards.load_for(rank, positions[i]); });
        };
      };
      each_batch<Codec>(
          call,
          [&](uint32_t at, auto& row) {
            const auto load_for = loader(at);
            if (shards.gathers()) return row.fill(call, [&] { return load_for(0); });
            row.each(call, 1, [&](uint32_t distance, Held& held) {
              held = load_for(call.rank_at(distance));
            });
          },
          [&](uint32_t at, auto& row) {
            row.each(call, 1, [&](uint32_t distance, Held& held) {
              if (distance == 1 || !one_copy) staging.store(distance, call.rank(), at, held);
            });
          });
      barrier.sync();
      each_batch<Codec>(
          call,
          [&](uint32_t at, auto& row) {
            row.each(call, 0, [&](uint32_t rank, Held& held) {
              const bool own = rank == call.rank();
              held = own ? loader(at)(rank) : hold<Codec>([](uint32_t) { return poison(); });
              staging.load_if(!own & call.healthy, holder_of(rank), rank, at, held);
            });
          },
          [&](uint32_t at, auto& row) {
            auto each_packet = [&](auto body) {
              unrolled<Codec::kPackets>(
                  [&](uint32_t i) { body(i, shards.position(round, at + i)); });
            };
            if constexpr (kCopies<T>) {
              each_packet([&](uint32_t i, auto position) {
                row.each(call, 0, [&](uint32_t rank, Held& held) {
                  shards.store_from(rank, position, Codec::packet(held, i));
                });
              });
            } else {
              row.sum(call, [&](auto total) {
                each_packet([&](uint32_t i, auto to) { shards.store_sum(to, total(i).rounded()); });
              });
            }
            staging.discard_terms(at);
          });
    }
    pdl_trigger();
    barrier.sync();
  }
};

}  // namespace trtar
