// Pairwise two-shot with a codec. A Lamport buffer cannot carry any bytes, so this takes the phases
// of staged two-shot, and changes only how they cross the link. A block writes to one peer at a
// time, with a barrier after each, and sends its sums, since PCIe reads from a peer slowly.
//
// A sender's place holds a span of terms, and behind it a span of sums. A peer's next call may fill
// that whole place with terms, so a closing barrier follows the last read.
#pragma once

#include "algorithms/staged.h"

namespace trtar {

template <typename Codec, typename Call, typename Finish>
class PairwiseStager : Stager<Codec, Call, Finish> {
  using Phases = Stager<Codec, Call, Finish>;
  using Phases::call_;

 public:
  using Phases::Phases;

  // As in `run_pipeline`, a step overwrites only what was read before the last step's barriers.
  TRTAR_FN void run() const {
    const uint32_t rounds = call_.args.rounds;
    Barrier barrier(call_);
    for (uint32_t step = 0; step < rounds + 2; ++step) {
      if (step == rounds) pdl_trigger();
      if (step >= 1 && step <= rounds) Phases::reduce(step - 1);
      if (step >= 2) Phases::template gather</*kSent=*/true>(step - 2);
      TRTAR_NO_UNROLL
      for (uint32_t distance = 1; distance < call_.world_size() && step <= rounds; ++distance) {
        if (step < rounds) send_terms(step, distance);
        if (step >= 1) send_sums(step - 1, distance);
        barrier.sync();
      }
    }
    barrier.sync();
  }

 private:
  TRTAR_FN void send_terms(uint32_t round, uint32_t distance) const {
    const Staging<Codec, Call> staging{call_, round};
    each_group<Codec>(call_, [&](uint32_t at) {
      const auto first = Phases::index(round, call_.rank_at(distance), at);
      staging.store(distance, call_.rank(), at, Phases::load_if(true, first));
    });
  }

  // From the rank's own staging, where the same thread has put them. The output will not do, since
  // int8 would round it again.
  TRTAR_FN void send_sums(uint32_t round, uint32_t distance) const {
    const Staging<Codec, Call> staging{call_, round};
    each_group<Codec>(call_, [&](uint32_t at) {
      typename Codec::Held held{};
      staging.load_sum_if(call_.healthy, 0, at, held);
      staging.store(distance, call_.rank(), call_.args.span + at, held);
    });
  }
};

}  // namespace trtar
