// Two-shot with an epilogue. The chunks of a tile go round-robin to the ranks. Each
// rank computes the new residual of its own chunks, and all ranks gather that and finish it. So
// the bytes over links are those of the plain all-reduce.
#pragma once

#include "algorithms/fused/tile.h"
#include "protocol/lamport.h"
#include "protocol/sample.h"
#include "protocol/staging.h"

namespace trtar {

// Where one packet of a batch is summed, if it is wanted at all.
struct Route {
  bool wanted;
  uint32_t owner, at;
};

// `ByLamport` and `ByStaging` move the terms and the sums for `RowPhases`. In the first, slot r
// holds rank r's terms, and slot N + r its sums.
template <typename Call>
struct ByLamport {
  // Most tiles have one row, and code for a second made those calls 5% slower.
  static constexpr uint32_t kBatch = 1;

  TRTAR_FN void send_term(uint32_t, uint32_t owner, uint32_t at, const Packet& term) const {
    call.clear_to_send();
    lamport.send(call.distance_to(owner), 0, at, Sanitised(term));
  }

  TRTAR_FN void take_terms(uint32_t, uint32_t at, const Packet& own,
                           Packet (&terms)[Call::kWidth]) const {
    call.clear_to_send();
    lamport.receive_from_all(0, at, Sanitised(own), terms);
    pdl_trigger();
  }

  TRTAR_FN void release_terms(uint32_t, uint32_t) const {}

  // The sum goes to this rank too, because another of its warps may be the one to finish it.
  TRTAR_FN void send_sum(uint32_t, uint32_t at, const Packet& total) const {
    call.each(0, [&](uint32_t distance) {
      lamport.send(distance, call.world_size(), at, Sanitised(total));
    });
  }

  TRTAR_FN void take_sums(uint32_t, const Route (&routes)[1], Packet (&sums)[1]) const {
    sums[0] = lamport.receive(routes[0].owner, call.world_size() + routes[0].owner, routes[0].at);
  }

  Call& call;
  LamportBuffer<Call>& lamport;
};

template <typename Call>
struct ByStaging {
  static constexpr uint32_t kBatch = Call::kWhole ? 4 : 2;

  TRTAR_FN void send_term(uint32_t round, uint32_t owner, uint32_t at, const Packet& term) const {
    if (call.healthy)
      store_system(staged(call, call.distance_to(owner), round, call.rank(), at), term);
  }

  TRTAR_FN void take_terms(uint32_t round, uint32_t at, const Packet& own,
                           Packet (&terms)[Call::kWidth]) const {
    call.each(0, [&](uint32_t rank) {
      terms[rank] = own;
      load_system_if(rank != call.rank(), staged(call, 0, round, rank, at), terms[rank]);
    });
  }

  TRTAR_FN void release_terms(uint32_t round, uint32_t at) const {
    TRTAR_NO_UNROLL
    for (uint32_t distance = 1; distance < call.world_size(); ++distance) {
      discard_term(call, round, distance, at);
    }
  }

  TRTAR_FN void send_sum(uint32_t round, uint32_t at, const Packet& total) const {
    if (call.healthy) store_system(staged_sum(call, 0, round, at), total);
  }

  template <uint32_t kCount>
  TRTAR_FN void take_sums(uint32_t round, const Route (&routes)[kCount],
                          Packet (&sums)[kCount]) const {
    unrolled<kCount>([&](uint32_t i) {
      const auto [wanted, owner, at] = routes[i];
      sums[i] = poison();
      load_system_if(wanted & call.healthy, staged_sum(call, call.distance_to(owner), round, at),
                     sums[i]);
    });
  }

  Call& call;
};

template <typename T, typename Call, typename Carrier>
class RowPhases {
 public:
  TRTAR_FN RowPhases(Carrier carrier, const trtar_fused_args& args)
      : carrier_(carrier),
        call_(carrier.call),
        args_(args),
        rows_{args},
        epilogue_(args),
        writer_(args) {}

  TRTAR_FN void scatter(uint32_t round) const {
    const Tile<Index> tile = tile_of(round);
    each_chunk(args_, [&](uint32_t chunk) {
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk * kLanes + lane;
        TRTAR_NO_UNROLL
        for (uint32_t row = 0; row < tile.rows && rows_.has_column(column); row += kBatch) {
          Route to[kBatch];
          Packet terms[kBatch];
          unrolled<kBatch>([&](uint32_t i) {
            to[i] = route_of(row + i < tile.rows, row + i, column);
            to[i].wanted &= to[i].owner != call_.rank();
            terms[i] = rows_.input(tile.first_row + row + i).load_if(to[i].wanted, column);
          });
          unrolled<kBatch>([&](uint32_t i) {
            if (to[i].wanted) carrier_.send_term(round, to[i].owner, to[i].at, terms[i]);
          });
        }
      });
    });
  }

  TRTAR_FN void reduce(uint32_t round) const {
    const Tile<Index> tile = tile_of(round);
    each_own_chunk(call_, tile.rows * args_.row_chunks, [&](uint32_t chunk) {
      const Index row = tile.first_row + chunk / args_.row_chunks;
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk % args_.row_chunks * kLanes + lane, at = offset(chunk, lane);
        if (rows_.has_column(column)) {
          const Packet own = rows_.input(row).load(column);
          const Packet residual = epilogue_.residual(row).load(column);
          Packet terms[Call::kWidth];
          carrier_.take_terms(round, at, own, terms);
          const Widened<T> summed = wide_sum<T>(terms, call_.world_size());
          carrier_.send_sum(round, at, epilogue_.add(summed, column, residual));
        }
        carrier_.release_terms(round, at);
      });
    });
  }

  TRTAR_FN void gather(uint32_t round) const {
    writer_.write(tile_of(afresh(round)), [&](uint32_t row, uint32_t count, uint32_t column,
                                              Packet(&sums)[kBatch]) {
      Route from[kBatch];
      unrolled<kBatch>([&](uint32_t i) { from[i] = route_of(i < count, row + i, column); });
      carrier_.take_sums(round, from, sums);
    });
  }

 private:
  // The rows that a thread has in flight.
  static constexpr uint32_t kBatch = Carrier::kBatch;
  using Index = typename Call::Index;

  TRTAR_FN Tile<Index> tile_of(Index round) const {
    return {args_, round * call_.workers() + call_.worker()};
  }

  TRTAR_FN Route route_of(bool wanted, uint32_t row, uint32_t column) const {
    const uint32_t chunk = row * args_.row_chunks + column / kLanes;
    return {wanted, owner_of(call_, chunk), offset(chunk, column % kLanes)};
  }

  TRTAR_FN uint32_t offset(uint32_t chunk, uint32_t lane) const {
    const uint32_t ranks = call_.world_size();
    const uint32_t share = (args_.tile_rows * args_.row_chunks + ranks - 1) / ranks;
    return (call_.worker() * share + chunk / ranks) * kLanes + lane;
  }

  const Carrier carrier_;
  Call& call_;
  const trtar_fused_args& args_;
  const Rows<typename Call::Tensor> rows_;
  const Epilogue<T, typename Call::Tensor> epilogue_;
  const TileWriter<T, typename Call::Tensor, kBatch, kBatch == 1> writer_;
};

// A chunk has the same owner in every round. So a rank that writes to a bank again has heard from
// that bank's reader in the round between, which `each_round` requires.
template <typename T>
struct FusedTwoShot : SampledCollective<T> {
  static constexpr uint32_t kSlotsPerRank = 2;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    LamportBuffer lamport(call, kSlotsPerRank);
    RowPhases<T, Call, ByLamport<Call>> phases({call, lamport}, args);
    call.begin();
    lamport.each_round([&](uint32_t round) {
      phases.scatter(round);
      if (round == 0) {
        // Only the sample needs the epoch in this loop, and no register is left to hold it.
        call.reread_epoch();
        send_sample<T>(call, args);
      }
      phases.reduce(round);
      phases.gather(round);
    });
  }
};

template <typename T>
struct FusedStaged : SampledCollective<T> {
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    call.begin();
    call.clear_to_send();
    send_sample<T>(call, args);
    run_pipeline(call, RowPhases<T, Call, ByStaging<Call>>({call}, args));
  }
};

}  // namespace trtar
