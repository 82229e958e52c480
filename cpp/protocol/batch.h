// The order in which a thread of a staged call loads and stores, which keeps the link full with the
// registers that it has.
#pragma once

#include "codecs/plain.h"
#include "protocol/chunk.h"

namespace trtar {

// A row is what a thread holds of one offset: something from each rank, or for each. This one holds
// all of those at once.
template <typename Codec, typename Call>
struct WholeRow {
  template <typename Body>
  TRTAR_FN void each(const Call& call, uint32_t first, Body body) {
    call.each(first, [&](uint32_t i) { body(i, held[i]); });
  }

  // Holds `make()` for every peer.
  template <typename Make>
  TRTAR_FN void fill(const Call& call, Make make) {
    const auto made = make();
    call.each(1, [&](uint32_t i) { held[i] = made; });
  }

  // Calls `use(total)`, where `total(i)` is the float32 sum in rank order of the offset's packet i.
  template <typename Use>
  TRTAR_FN void sum(const Call& call, Use use) const {
    use([&](uint32_t packet) {
      auto total = Codec::widened(held[0], packet);
      call.each(1, [&](uint32_t rank) { total.add(Codec::widened(held[rank], packet)); });
      return total;
    });
  }

  typename Codec::Held held[Call::kWidth];
};

// A codec's groups from eight ranks would not fit in a thread's 64 registers. So this row
// holds one rank's at a time, and the sum so far.
template <typename Codec, typename Call>
struct RowInTurns {
  template <typename Body>
  TRTAR_FN void each(const Call&, uint32_t first, Body body) {
    if (turn >= first) body(turn, held);
  }

  template <typename Make>
  TRTAR_FN void fill(const Call&, Make make) {
    if (turn == 1) held = make();
  }

  template <typename Use>
  TRTAR_FN void sum(const Call& call, Use use) {
    auto total = [&](uint32_t packet) {
      decltype(Codec::widened(held, 0)) wide(Packet{});
      unrolled<kCount>([&](uint32_t i) { wide.values[i] = totals[packet][i]; });
      return wide;
    };
    unrolled<Codec::kPackets>([&](uint32_t packet) {
      const auto term = Codec::widened(held, packet);
      unrolled<kCount>([&](uint32_t i) {
        totals[packet][i] = turn == 0 ? term.values[i] : totals[packet][i] + term.values[i];
      });
    });
    if (turn + 1 == call.world_size()) use(total);
  }

  // The elements of a packet. Only 16-bit types are compressed.
  static constexpr uint32_t kCount = 8;

  uint32_t turn;
  typename Codec::Held held{};
  float totals[Codec::kPackets][kCount]{};
};

// Runs `body(at)` for each of a codec's groups that this thread has in the span.
template <typename Codec, typename Call, typename Body>
TRTAR_FN void each_group(const Call& call, Body body) {
  const uint32_t tile = call.args.span / call.workers();
  TRTAR_NO_UNROLL
  for (uint32_t at = thread() * Codec::kPackets; at < tile; at += threads() * Codec::kPackets)
    body(call.worker() * tile + at);
}

// Runs `load(at, row)` and then `store(at, row)` over this block's share of the span. Plain packets
// go in batches that keep about eight loads in flight for each thread.
template <typename Codec, typename Call, typename Load, typename Store>
TRTAR_FN void each_batch(const Call& call, Load load, Store store) {
  if constexpr (Codec::kPackets == 1) {
    const uint32_t tile = call.args.span / call.workers();
    constexpr uint32_t kBatch = TRTAR_MAX_RANKS / Call::kWidth;
    const uint32_t within = thread() % kWarpThreads;
    TRTAR_NO_UNROLL
    for (uint32_t first = (thread() - within) * kBatch + within; first < tile;
         first += threads() * kBatch) {
      const uint32_t at = call.worker() * tile + first;
      WholeRow<Codec, Call> rows[kBatch];
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) load(at + i * kWarpThreads, rows[i]);
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) store(at + i * kWarpThreads, rows[i]);
    }
  } else {
    each_group<Codec>(call, [&](uint32_t at) {
      RowInTurns<Codec, Call> row{};
      TRTAR_NO_UNROLL
      for (; row.turn < call.world_size(); ++row.turn) {
        load(at, row);
        store(at, row);
      }
    });
  }
}

// As `each_batch`, for a phase that only copies to or from each peer. A codec's turns are then
// independent, and go to different warps, so that a small tile still has many loads in flight. The
// first warps are the last to get any, since they also sum the tile and signal the barrier.
template <typename Codec, typename Call, typename Load, typename Store>
TRTAR_FN void each_copy(const Call& call, Load load, Store store) {
  if constexpr (Codec::kPackets == 1) {
    each_batch<Codec>(call, load, store);
  } else {
    const uint32_t tile = call.args.span / call.workers();
    const uint32_t first = (warps() - 1 - warp()) * kWarpThreads + thread() % kWarpThreads;
    TRTAR_NO_UNROLL
    for (uint32_t i = first * Codec::kPackets; i < (call.world_size() - 1) * tile;
         i += threads() * Codec::kPackets) {
      RowInTurns<Codec, Call> row{1 + i / tile};
      load(call.worker() * tile + i % tile, row);
      store(call.worker() * tile + i % tile, row);
    }
  }
}

// `packet_at(i)` gives the packets of an offset.
template <typename Codec, typename PacketAt>
TRTAR_FN typename Codec::Held hold(PacketAt packet_at) {
  return Codec::hold(Packets<Codec::kPackets>::of(packet_at));
}

}  // namespace trtar
