// One-shot: every rank sends its whole tensor to every peer, and sums what it gets.
// One trip, and N - 1 tensors over each rank's links. Box r holds rank r's packets.
#pragma once

#include "device/mailbox.h"
#include "device/sum.h"

namespace trtar {

template <typename T, int kWidth>
struct OneShot {
  static TRTAR_FN bool work(const Call& call) {
    const Tensor input = call.input(), output = call.output();
    const uint32_t span = call.args.span, stride = call.offset_stride();
    Mailbox mail(call);

    for (uint32_t round = 0; round < call.args.rounds; ++round) {
      const uint64_t start = uint64_t{round} * span;
      mail.begin_round(round);

      TRTAR_NO_UNROLL
      for (uint32_t at = call.first_offset(); at < span; at += stride) {
        mail.send_to_all<kWidth>(call.rank(), at, input.load(start + at));
      }
      TRTAR_NO_UNROLL
      for (uint32_t at = call.first_offset(); at < span; at += stride) {
        Packet terms[kWidth];
        if (!mail.receive_from_all(0, at, terms, input.load(start + at))) return false;
        output.store(start + at, sum<T>(terms, call.world_size()));
      }
    }
    return true;
  }
};

}  // namespace trtar
