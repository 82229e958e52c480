// What a collective algorithm is. docs/architecture.md walks through adding one.
#pragma once

#include "platform/platform.h"

namespace trtar {

// An algorithm derives from this, overrides the constants that differ, and defines
//
//   template <typename Call> static TRTAR_FN void work(Call& call);
//
// which every worker thread runs. It calls `call.begin()` before it touches a tensor, and
// `call.clear_to_send()` before it first sends. An algorithm with an argument struct of its own
// gets that as a second parameter.
//
// The host sizes a call's grid and rounds from the first two constants.
struct Collective {
  // The Lamport slots that each offset of the span has, for each rank. With none, the data goes
  // through staging.
  static constexpr uint32_t kSlotsPerRank = 0;
  // Whether a round covers one span for each rank. If not, it covers one span in all.
  static constexpr bool kSharded = true;
  // Whether to compile a second path with no loops, for a call with one packet for each thread.
  static constexpr bool kHasOnePass = false;
  // False if every call is such a one, so that a specialised kernel needs only that path.
  static constexpr bool kHasLoops = true;
  // A product's general kernel too has only that path. Its header block is the last: a
  // multiprocessor holds only two of its blocks, and coming first, that one would push two workers
  // onto another.
  static constexpr bool kIsProduct = false;

  // What the header block compares among the ranks once it has compared their headers.
  template <typename Call, typename... Args>
  static TRTAR_FN void check(Call&, const Args&...) {}
};

}  // namespace trtar
