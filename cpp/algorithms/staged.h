// Staged two-shot, for large tensors. Restoring the sentinels of a Lamport buffer adds a third to
// the memory traffic, which then costs more than a barrier. So this goes through staging memory,
// with one barrier a round. Peers read the sums from their owner, so each is written once and not N
// - 1 times. The bytes over links are two-shot's.
#pragma once

#include "protocol/staging.h"
#include "protocol/sum.h"

namespace trtar {

// `finish(total, index)` rounds the float32 sum of the packet with that index.
template <typename Codec, typename Call, typename Finish>
class Stager {
 public:
  TRTAR_FN Stager(Call& call, Finish finish) : call_(call), finish_(finish) {}

  TRTAR_FN void run() const { run_pipeline(call_, *this); }

  TRTAR_FN void scatter(uint32_t round) const {
    const Staging<Codec, Call> staging{call_, round};
    each_copy<Codec>(
        call_,
        [&](uint32_t at, auto& row) {
          row.each(call_, 1, [&](uint32_t distance, Held& held) {
            held = load_if(true, index(round, call_.rank_at(distance), at));
          });
        },
        [&](uint32_t at, auto& row) {
          row.each(call_, 1, [&](uint32_t distance, Held& held) {
            staging.store(distance, call_.rank(), at, held);
          });
        });
  }

  // The owner's term and sum pass through the codec too. Under one that rounds, the result would
  // otherwise differ between the ranks, and depend on who owns a shard.
  TRTAR_FN void reduce(uint32_t round) const {
    const Staging<Codec, Call> staging{call_, round};
    each_batch<Codec>(
        call_,
        [&](uint32_t at, auto& row) {
          row.each(call_, 0, [&](uint32_t rank, Held& held) {
            held = load_if(rank == call_.rank(), index(round, call_.rank(), at));
            staging.load_if(rank != call_.rank(), 0, rank, at, held);
          });
        },
        [&](uint32_t at, auto& row) {
          row.sum(call_, [&](auto total) {
            const Index first = index(round, call_.rank(), at);
            const Held held = hold<Codec>([&](uint32_t i) {
              return call_.healthy ? finish_(total(i), first + i) : poison();
            });
            staging.store_sum(at, held);
            store(first, held);
            staging.discard_terms(at);
          });
        });
  }

  // With `kSent`, each owner has written its sums to this rank's staging, behind its terms.
  template <bool kSent = false>
  TRTAR_FN void gather(uint32_t round) const {
    const Staging<Codec, Call> staging{call_, round};
    each_copy<Codec>(
        call_,
        [&](uint32_t at, auto& row) {
          row.each(call_, 1, [&](uint32_t distance, Held& held) {
            held = hold<Codec>([](uint32_t) { return poison(); });
            if constexpr (kSent) {
              staging.load_if(call_.healthy, 0, call_.rank_at(distance), call_.args.span + at,
                              held);
            } else {
              staging.load_sum_if(call_.healthy, distance, at, held);
            }
          });
        },
        [&](uint32_t at, auto& row) {
          row.each(call_, 1, [&](uint32_t distance, Held& held) {
            store(index(round, call_.rank_at(distance), at), held);
          });
        });
  }

 protected:
  using Held = typename Codec::Held;
  using Index = typename Call::Index;

  TRTAR_FN Index index(Index round, uint32_t shard, uint32_t at) const {
    return (round * call_.world_size() + shard) * call_.args.span + at;
  }

  TRTAR_FN Held load_if(bool wanted, Index first) const {
    if (Codec::kPackets > 1 && !wanted) return {};
    return hold<Codec>([&](uint32_t i) { return call_.input().load_if(wanted, first + i); });
  }

  TRTAR_FN void store(Index first, const Held& held) const {
    unrolled<Codec::kPackets>(
        [&](uint32_t i) { call_.output().store(first + i, Codec::packet(held, i)); });
  }

  Call& call_;
  const Finish finish_;
};

template <typename T, typename Codec = Plain<T>, template <typename...> class Pipeline = Stager>
struct Staged : Collective {
  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    call.begin();
    call.clear_to_send();
    count_call<Codec>(call);
    auto round = [](const Widened<T>& total, typename Call::Index) { return total.rounded(); };
    Pipeline<Codec, Call, decltype(round)>(call, round).run();
  }
};

}  // namespace trtar
