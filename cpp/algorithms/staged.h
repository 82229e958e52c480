// Staged two-shot, for large tensors. Restoring the sentinels of a Lamport buffer adds a third to
// the memory traffic, which then costs more than a barrier. So this goes through staging memory,
// with one barrier a round. Peers read the sums from their owner, so each is written once and not N
// - 1 times. The bytes over links are two-shot's.
#pragma once

#include "protocol/staging.h"
#include "protocol/sum.h"

namespace trtar {

template <typename T, typename Call>
class Stager {
 public:
  TRTAR_FN explicit Stager(Call& call) : call_(call) {}

  TRTAR_FN void scatter(uint32_t round) const {
    each_batch(
        call_,
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            row[distance] = call_.input().load(index(round, call_.rank_at(distance), at));
          });
        },
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            if (call_.healthy)
              store_system(staged(call_, distance, round, call_.rank(), at), row[distance]);
          });
        });
  }

  TRTAR_FN void reduce(uint32_t round) const {
    each_batch(
        call_,
        [&](uint32_t at, Row& row) {
          call_.each(0, [&](uint32_t rank) {
            row[rank] = call_.input().load_if(rank == call_.rank(), index(round, call_.rank(), at));
            load_system_if(rank != call_.rank(), staged(call_, 0, round, rank, at), row[rank]);
          });
        },
        [&](uint32_t at, Row& row) {
          const Packet total = call_.healthy ? sum<T>(row, call_.world_size()) : poison();
          if (call_.healthy) store_system(staged(call_, 0, round, call_.rank(), at), total);
          call_.output().store(index(round, call_.rank(), at), total);
          call_.each(1, [&](uint32_t distance) { discard_term(call_, round, distance, at); });
        });
  }

  TRTAR_FN void gather(uint32_t round) const {
    each_batch(
        call_,
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            row[distance] = poison();
            load_system_if(call_.healthy,
                           staged(call_, distance, round, call_.rank_at(distance), at),
                           row[distance]);
          });
        },
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            call_.output().store(index(round, call_.rank_at(distance), at), row[distance]);
          });
        });
  }

 private:
  using Row = Packet[Call::kWidth];
  using Index = typename Call::Index;

  TRTAR_FN Index index(Index round, uint32_t shard, uint32_t at) const {
    return (round * call_.world_size() + shard) * call_.args.span + at;
  }

  Call& call_;
};

template <typename T>
struct Staged : Collective {
  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    call.begin();
    call.clear_to_send();
    run_pipeline(call, Stager<T, Call>(call));
  }
};

}  // namespace trtar
