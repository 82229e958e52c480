// Two-shot: rank r sums shard r of every tensor, and sends the result to all. That is two trips,
// and 2 (N - 1) / N of a tensor over each rank's links, which is the least possible. Slot r holds
// rank r's terms, and slot N + d the sums of the rank d places on.
#pragma once

#include "protocol/lamport.h"
#include "protocol/sum.h"

namespace trtar {

template <typename T>
struct TwoShot : Collective {
  static constexpr uint32_t kSlotsPerRank = 2;
  static constexpr bool kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    using Index = typename Call::Index;
    const auto input = call.input(), output = call.output();
    const uint32_t rank = call.rank(), world_size = call.world_size();
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    lamport.each_round([&](Index round) {
      auto index = [&](uint32_t shard, uint32_t at) {
        return (round * world_size + shard) * call.args.span + at;
      };
      Packet row[Call::kWidth], own;

      lamport.each_offset([&](uint32_t at) {
        call.each(1, [&](uint32_t distance) {
          row[distance] = input.load(index(call.rank_at(distance), at));
        });
        if (Call::kOnePass) own = input.load(index(rank, at));
        call.clear_to_send();
        call.each(
            1, [&](uint32_t distance) { lamport.send(distance, 0, at, Sanitised(row[distance])); });
      });
      lamport.each_offset([&](uint32_t at) {
        if (!Call::kOnePass) own = input.load(index(rank, at));
        lamport.receive_from_all(0, at, Sanitised(own), row, [&] {
          if (!Call::kOnePass) pdl_trigger();
          const Packet total = sum<T>(row, world_size);
          lamport.share(world_size, at, Sanitised(total));
          output.store(index(rank, at), total);
        });
      });
      lamport.each_offset([&](uint32_t at) {
        lamport.gather(world_size, at, [&](uint32_t distance, const Packet& total) {
          output.store(index(call.rank_at(distance), at), total);
        });
      });
    });
  }
};

}  // namespace trtar
