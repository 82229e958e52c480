// Pairwise two-shot, for PCIe, where writing to all peers at once can collapse the bandwidth. In
// step d of either half, a rank sends only to the rank d places on, and then waits for the rank d
// places back, which keeps the ranks in step. The terms stay in their slots until all have come, so
// the sum is still in rank order. Slot r holds rank r's terms, and slot N + r its sums.
#pragma once

#include "protocol/lamport.h"
#include "protocol/sum.h"

namespace trtar {

template <typename T>
struct Pairwise : Collective {
  static constexpr uint32_t kSlotsPerRank = 2;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    using Index = typename Call::Index;
    const auto input = call.input(), output = call.output();
    const uint32_t rank = call.rank(), world_size = call.world_size();
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();
    call.clear_to_send();

    lamport.each_round([&](Index round) {
      auto index = [&](uint32_t shard, uint32_t at) {
        return (round * world_size + shard) * call.args.span + at;
      };

      TRTAR_NO_UNROLL
      for (uint32_t step = 1; step < world_size; ++step) {
        const uint32_t to = call.rank_at(step), from = call.rank_at(world_size - step);
        lamport.each_offset(
            [&](uint32_t at) { lamport.send(step, 0, at, Sanitised(input.load(index(to, at)))); });
        lamport.each_offset([&](uint32_t at) { lamport.await(from, from, at); });
      }
      lamport.each_offset([&](uint32_t at) {
        Packet terms[Call::kWidth];
        lamport.receive_from_all(0, at, Sanitised(input.load(index(rank, at))), terms);
        pdl_trigger();
        output.store(index(rank, at), sum<T>(terms, world_size));
      });
      TRTAR_NO_UNROLL
      for (uint32_t step = 1; step < world_size; ++step) {
        const uint32_t from = call.rank_at(world_size - step);
        lamport.each_offset([&](uint32_t at) {
          lamport.send(step, world_size, at, Sanitised(output.load(index(rank, at))));
        });
        lamport.each_offset([&](uint32_t at) {
          output.store(index(from, at), lamport.receive(from, world_size + from, at));
        });
      }
    });
  }
};

}  // namespace trtar
