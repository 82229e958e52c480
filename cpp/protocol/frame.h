// The frame around every collective: it gives one block the header check, and the other blocks the
// work.
#pragma once

#include "protocol/call.h"
#include "protocol/headers.h"

namespace trtar {

template <typename Algorithm, typename Call, typename... More>
TRTAR_FN void run_block(const trtar_call_args& args, const More&... more) {
  Call call(args);
  if (call.checks_headers()) {
    check_headers(call);
    Algorithm::check(call, more...);
  } else {
    Algorithm::work(call, more...);
  }
  call.end();
}

template <typename Algorithm, int kRanks, typename... More>
TRTAR_FN void run_call(const trtar_call_args& args, const More&... more) {
  if constexpr (Algorithm::kIsProduct) {
    run_block<Algorithm, BasicCall<kRanks, true, true>>(args, more...);
  } else if constexpr (Algorithm::kHasOnePass && kRanks != kAnyRanks) {
    if (!Algorithm::kHasLoops || args.one_pass)
      return run_block<Algorithm, BasicCall<kRanks, true>>(args, more...);
  }
  if constexpr (!Algorithm::kIsProduct && (Algorithm::kHasLoops || kRanks == kAnyRanks)) {
    run_block<Algorithm, BasicCall<kRanks, false>>(args, more...);
  }
}

// `Args` is `trtar_call_args`, or a struct that holds one as `call`.
template <typename Algorithm, int kRanks, typename Args>
TRTAR_FN void run_collective(const Args& args) {
  if constexpr (std::is_same_v<Args, trtar_call_args>) {
    run_call<Algorithm, kRanks>(args);
  } else {
    run_call<Algorithm, kRanks>(args.call, args);
  }
}

}  // namespace trtar
