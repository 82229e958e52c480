// Ring: a reduce-scatter and then an all-gather, each of N - 1 hops to the next rank only.
// Two-shot's bytes in 2 (N - 1) trips, with a rounding at each hop of the first half. Every lane is
// a pipeline of its own, so all links carry data at once. Box h holds what hop h delivers.
#pragma once

#include "device/mailbox.h"
#include "device/sum.h"

namespace trtar {

template <typename T>
struct Ring {
  static TRTAR_FN bool work(const Call& call) {
    const Tensor input = call.input(), output = call.output();
    const uint32_t world_size = call.world_size(), hops = world_size - 1;
    const uint32_t previous = call.rank_at(hops), span = call.args.span;
    Mailbox mail(call);

    for (uint32_t round = 0; round < call.args.rounds; ++round) {
      mail.begin_round(round);
      uint32_t shard = call.rank();

      // Steps 0 to `hops` add this rank's term; from `hops` on, the packet is the finished sum.
      for (uint32_t step = 0; step <= 2 * hops; ++step) {
        const uint64_t start = (uint64_t{round} * world_size + shard) * span;
        const bool adds = step <= hops;

        TRTAR_NO_UNROLL
        for (uint32_t at = call.first_offset(); at < span; at += call.offset_stride()) {
          Packet packet = adds ? input.load(start + at) : Packet{};
          if (step > 0) {
            Packet received;
            if (!mail.receive(previous, step - 1, at, received)) return false;
            packet = adds ? sum<T, 2>({received, packet}) : received;
          }
          if (step < 2 * hops) mail.send(1, step, at, packet);
          if (step >= hops) output.store(start + at, packet);
        }
        shard = shard == 0 ? hops : shard - 1;
      }
    }
    return true;
  }
};

}  // namespace trtar
