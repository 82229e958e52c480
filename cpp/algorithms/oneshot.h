// One-shot: every rank sends its whole tensor to every peer, and sums what it receives. That is one
// trip, and N - 1 tensors over each rank's links. Slot r holds rank r's packets.
//
// It needs no barrier. A packet announces its own arrival (protocol/lamport.h), no peer touches
// this rank's tensors, and the headers keep a peer from reusing a bank too soon
// (protocol/headers.h).
#pragma once

#include "protocol/lamport.h"
#include "protocol/sum.h"

namespace trtar {

template <typename T>
struct OneShot : Collective {
  static constexpr uint32_t kSlotsPerRank = 1;
  static constexpr bool kSharded = false, kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    using Index = typename Call::Index;
    const auto input = call.input(), output = call.output();
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    lamport.each_round([&](Index round) {
      const Index start = round * call.args.span;
      Sanitised own({});
      lamport.each_offset([&](uint32_t at) {
        const Packet loaded = input.load(start + at);
        call.clear_to_send();
        own = Sanitised(loaded);
        lamport.send_to_all(0, at, own);
      });
      lamport.each_offset([&](uint32_t at) {
        Packet terms[Call::kWidth];
        if (!Call::kOnePass) own = Sanitised(input.load(start + at));
        lamport.receive_from_all(0, at, own, terms, [&] {
          if (!Call::kOnePass) pdl_trigger();
          output.store(start + at, sum<T>(terms, call.world_size()));
        });
      });
    });
  }
};

}  // namespace trtar
