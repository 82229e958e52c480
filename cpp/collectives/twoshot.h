// Two-shot: rank r sums shard r of everyone's tensor, and sends the result to all.
// Two trips, and 2 (N - 1) / N of a tensor over each rank's links, the least possible.
// Box r holds rank r's terms, and box N + r its sums.
#pragma once

#include "device/mailbox.h"
#include "device/sum.h"

namespace trtar {

template <typename T, int kWidth>
struct TwoShot {
  static TRTAR_FN bool work(const Call& call) {
    const Tensor input = call.input(), output = call.output();
    const uint32_t rank = call.rank(), world_size = call.world_size();
    const uint32_t span = call.args.span, stride = call.offset_stride();
    Mailbox mail(call);

    for (uint32_t round = 0; round < call.args.rounds; ++round) {
      const uint64_t start = uint64_t{round} * span * world_size;
      auto index = [&](uint32_t shard, uint32_t at) { return start + (shard * span + at); };
      mail.begin_round(round);

      TRTAR_NO_UNROLL
      for (uint32_t at = call.first_offset(); at < span; at += stride) {
        Packet terms[kWidth] = {};
        TRTAR_UNROLL
        for (uint32_t distance = 1; distance < kWidth; ++distance) {
          if (distance < world_size) terms[distance] = input.load(index(call.rank_at(distance), at));
        }
        TRTAR_UNROLL
        for (uint32_t distance = 1; distance < kWidth; ++distance) {
          if (distance < world_size) mail.send(distance, rank, at, terms[distance]);
        }
      }
      TRTAR_NO_UNROLL
      for (uint32_t at = call.first_offset(); at < span; at += stride) {
        Packet terms[kWidth];
        if (!mail.receive_from_all(0, at, terms, input.load(index(rank, at)))) return false;
        Packet total = sum<T>(terms, world_size);
        mail.send_to_all<kWidth>(world_size + rank, at, total);
        output.store(index(rank, at), total);
      }
      TRTAR_NO_UNROLL
      for (uint32_t at = call.first_offset(); at < span; at += stride) {
        Packet totals[kWidth];
        if (!mail.receive_from_all(world_size, at, totals, {})) return false;
        TRTAR_UNROLL
        for (uint32_t shard = 0; shard < kWidth; ++shard) {
          if (shard < world_size && shard != rank) output.store(index(shard, at), totals[shard]);
        }
      }
    }
    return true;
  }
};

}  // namespace trtar
