// Two-shot: rank r sums shard r of everyone's tensor, and sends the result to all.
// Two trips, and 2 (N - 1) / N of a tensor over each rank's links, the least possible.
// Box r holds rank r's terms, and box N + r its sums.
#pragma once

#include "collectives/direct.h"
#include "device/mailbox.h"
#include "device/sum.h"

namespace trtar {

template <typename T>
struct TwoShot {
  static constexpr bool kHasOnePass = false;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    if (try_direct<T>(call)) return;
    using Index = typename Call::Index;
    const auto input = call.input(), output = call.output();
    const uint32_t rank = call.rank(), world_size = call.world_size();
    Mailbox mail(call, 2 * world_size);
    call.begin();

    mail.each_round([&](Index round) {
      auto index = [&](uint32_t shard, uint32_t at) {
        return (round * world_size + shard) * call.args.span + at;
      };
      Packet row[Call::kWidth];

      mail.each_offset([&](uint32_t at) {
        call.each(1, [&](uint32_t distance) {
          row[distance] = input.load(index(call.rank_at(distance), at));
        });
        call.check_health();
        call.each(1, [&](uint32_t distance) { mail.send(distance, 0, at, Letter(row[distance])); });
      });
      mail.each_offset([&](uint32_t at) {
        mail.receive_from_all(0, at, Letter(input.load(index(rank, at))), row);
        admit_successor();
        const Packet total = sum<T>(row, world_size);
        mail.send_to_all(world_size, at, Letter(total));
        output.store(index(rank, at), total);
      });
      mail.each_offset([&](uint32_t at) {
        mail.receive_from_all(world_size, at, Letter({}), row);
        call.each(0, [&](uint32_t shard) {
          if (shard != rank) output.store(index(shard, at), row[shard]);
        });
      });
    });
  }
};

}  // namespace trtar
