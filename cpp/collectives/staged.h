// Two-shot for large tensors. Mail must be cleared after use, which makes it a third more memory
// traffic; here plain staging memory is guarded by a barrier instead, and rounds are pipelined so
// that one barrier serves all three phases. The sums are fetched, so each is staged once and not
// N - 1 times. The bytes over links are two-shot's.
//
// Staging has a fixed place for each rank's terms; this rank's own place holds its sums.
#pragma once

#include "collectives/direct.h"
#include "device/barrier.h"
#include "device/sum.h"

namespace trtar {

template <typename T, typename Call>
class Stager {
 public:
  TRTAR_FN explicit Stager(Call& call) : call_(call) {}

  TRTAR_FN void scatter(uint32_t round) const {
    each_batch(
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            row[distance] = call_.input().load(index(round, call_.rank_at(distance), at));
          });
        },
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            if (call_.healthy)
              store_system(staged(distance, round, call_.rank(), at), row[distance]);
          });
        });
  }

  TRTAR_FN void reduce(uint32_t round) const {
    each_batch(
        [&](uint32_t at, Row& row) {
          call_.each(0, [&](uint32_t rank) {
            row[rank] = call_.input().load_if(rank == call_.rank(), index(round, call_.rank(), at));
            load_system_if(rank != call_.rank(), staged(0, round, rank, at), row[rank]);
          });
        },
        [&](uint32_t at, Row& row) {
          const Packet total = call_.healthy ? sum<T>(row, call_.world_size()) : poison();
          if (call_.healthy) store_system(staged(0, round, call_.rank(), at), total);
          call_.output().store(index(round, call_.rank(), at), total);
          call_.each(1, [&](uint32_t distance) {
            discard(staged(0, round, call_.rank_at(distance), at));
          });
        });
  }

  TRTAR_FN void gather(uint32_t round) const {
    each_batch(
        [&](uint32_t at, Row& row) {
          call_.each(1, [&](uint32_t distance) {
            row[distance] = poison();
            load_system_if(call_.healthy, staged(distance, round, call_.rank_at(distance), at),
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
  static constexpr int kWidth = Call::kWidth;
  static constexpr uint32_t kBatch = TRTAR_MAX_RANKS / kWidth;
  using Row = Packet[kWidth];
  using Index = typename Call::Index;

  // Over this block's tile of the span, with about eight loads a lane in flight.
  template <typename Load, typename Store>
  TRTAR_FN void each_batch(Load load, Store store) const {
    const uint32_t tile = call_.args.span / call_.workers();
    const uint32_t within = lane() % kWarpLanes;
    TRTAR_NO_UNROLL
    for (uint32_t first = (lane() - within) * kBatch + within; first < tile;
         first += lanes() * kBatch) {
      const uint32_t at = call_.worker() * tile + first;
      Row rows[kBatch];
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) load(at + i * kWarpLanes, rows[i]);
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) store(at + i * kWarpLanes, rows[i]);
    }
  }

  TRTAR_FN Index index(Index round, uint32_t shard, uint32_t at) const {
    return (round * call_.world_size() + shard) * call_.args.span + at;
  }

  TRTAR_FN Packet* staged(uint32_t distance, uint32_t round, uint32_t rank, uint32_t at) const {
    const trtar_group& group = call_.args.group;
    const uint32_t place = rank * TRTAR_STAGE_BANKS + round % TRTAR_STAGE_BANKS;
    return static_cast<Packet*>(group.stage[distance]) + (place * group.stage_place_packets + at);
  }

  Call& call_;
};

// Two banks are enough: a step overwrites only what was read in the step before, across a barrier.
// The next call needs none of its own. Its terms follow this call's last barrier, by which all
// terms were read, and its sums follow its own first, which peers reach only once this call has
// ended.
template <typename T>
struct Staged {
  static constexpr bool kHasOnePass = false;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    if (try_direct<T>(call)) return;
    call.begin();
    call.check_health();
    const Stager<T, Call> stager(call);
    const uint32_t rounds = call.args.rounds;
    Barrier barrier(call);

    for (uint32_t step = 0; step < rounds + 2; ++step) {
      if (step > 0) barrier.sync();
      if (step == rounds) admit_successor();
      if (step >= 1 && step <= rounds) stager.reduce(step - 1);
      if (step < rounds) stager.scatter(step);
      if (step >= 2) stager.gather(step - 2);
    }
  }
};

}  // namespace trtar
