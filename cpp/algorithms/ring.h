// Ring: a reduce-scatter and then an all-gather, each of N - 1 hops to the next rank only. It sends
// two-shot's bytes in 2 (N - 1) trips, and rounds at each hop of the first half. Each thread
// forwards a packet as soon as it has it, so all links carry data at once. Slot h holds what hop h
// delivers.
#pragma once

#include "protocol/lamport.h"
#include "protocol/sum.h"

namespace trtar {

template <typename T>
struct Ring : Collective {
  static constexpr uint32_t kSlotsPerRank = 2;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    using Index = typename Call::Index;
    const auto input = call.input(), output = call.output();
    const uint32_t hops = call.world_size() - 1, previous = call.rank_at(hops);
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();
    call.clear_to_send();

    lamport.each_round([&](Index round) {
      // Hop h delivers the shard of the rank h + 1 places back.
      auto start_of = [&](uint32_t places_back) {
        const uint32_t shard = call.rank_at(call.world_size() - places_back % call.world_size());
        return (round * call.world_size() + shard) * call.args.span;
      };

      lamport.each_offset(
          [&](uint32_t at) { lamport.pass_on(0, at, Sanitised(input.load(start_of(0) + at))); });
      TRTAR_NO_UNROLL
      for (uint32_t hop = 0; hop < hops; ++hop) {
        const Index start = start_of(hop + 1);
        lamport.each_offset([&](uint32_t at) {
          const Packet own = input.load(start + at);
          const Packet partial = sum<T, 2>({lamport.receive(previous, hop, at), own});
          lamport.pass_on(hop + 1, at, Sanitised(partial));
          if (hop + 1 < hops) return;
          pdl_trigger();
          output.store(start + at, partial);
        });
      }
      TRTAR_NO_UNROLL
      for (uint32_t hop = hops; hop < 2 * hops; ++hop) {
        const Index start = start_of(hop + 1);
        lamport.each_offset([&](uint32_t at) {
          const Packet total = lamport.receive(previous, hop, at);
          if (hop + 1 < 2 * hops) lamport.pass_on(hop + 1, at, Sanitised(total));
          output.store(start + at, total);
        });
      }
    });
  }
};

}  // namespace trtar
