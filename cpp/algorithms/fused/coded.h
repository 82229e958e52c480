// The first half of a fused call whose data a codec compresses. A codec's groups ignore rows, so
// this only makes the new residual, and a kernel that talks to no peer then normalises it.
#pragma once

#include "algorithms/staged.h"
#include "epilogues/epilogue.h"
#include "protocol/sample.h"

namespace trtar {

// A row must be a whole number of packets. A rank reads the residual only where it sums, before it
// writes there, so the output may be the residual.
template <typename T, typename Codec, template <typename...> class Pipeline = Stager>
struct StagedNewResidual : SampledCollective<T> {
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    call.begin();
    call.clear_to_send();
    count_call<Codec>(call);
    send_sample<T>(call, args);
    const typename Call::Tensor residual(args.epilogue.residual, args.call.bytes);
    auto add = [&](const Widened<T>& total, typename Call::Index index) {
      const uint32_t column = index % (args.row_bytes / sizeof(Packet));
      return Epilogue<T, typename Call::Tensor>(args).add(total, column, residual.load(index));
    };
    Pipeline<Codec, Call, decltype(add)>(call, add).run();
  }
};

}  // namespace trtar
