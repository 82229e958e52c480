// How the warps that hold a row's chunks pass each other their partials. The whole warp calls
// these, and `at` numbers the chunk.
#pragma once

#include "protocol/call.h"
#include "protocol/chunk.h"

namespace trtar {

// Within a block. A block barrier must lie between a `put` and a `get`.
struct SharedPartials {
  template <uint32_t kCount>
  TRTAR_FN void put(uint32_t at, const float (&partials)[kCount]) {
    if (leads_warp()) unrolled<kCount>([&](uint32_t i) { values[i][at] = partials[i]; });
  }

  template <uint32_t kCount>
  TRTAR_FN void get(uint32_t at, float (&partials)[kCount]) const {
    unrolled<kCount>([&](uint32_t i) { partials[i] = values[i][at]; });
  }

  float values[TRTAR_MAX_PARTIALS][TRTAR_MAX_ROW_CHUNKS];
};

// Between blocks, through this rank's state. Each word holds half of a float and 48 bits of the
// epoch, so it shows by itself that it is current. An entry may lie unused for any number of calls,
// but the epoch has only 47 bits and never wraps.
template <typename Call, uint32_t kCount>
TRTAR_FN void publish_partials(const Call& call, uint32_t at, const float (&partials)[kCount]) {
  if (!leads_warp()) return;
  const uint64_t stamp = (call.epoch + 1) << 16;
  unrolled<kCount>([&](uint32_t i) {
    const uint32_t bits = as_bits(partials[i]);
    store_system(&call.state.partials[i][at], Pair{stamp | bits >> 16, stamp | (bits & 0xffff)});
  });
}

template <typename Call, uint32_t kCount>
TRTAR_FN void await_partials(Call& call, uint32_t at, float (&partials)[kCount]) {
  const uint64_t stamp = (call.epoch + 1) << 16;
  uint32_t bits[kCount];
  const bool arrived = call.wait_for(call.rank(), [&] {
    uint64_t stale = 0;
    unrolled<kCount>([&](uint32_t i) {
      const Pair halves = load_system(&call.state.partials[i][at]);
      stale |= (halves.first ^ stamp) | (halves.second ^ stamp);
      bits[i] = halves.first << 16 | (halves.second & 0xffff);
    });
    return stale >> 16 == 0;
  });
  unrolled<kCount>([&](uint32_t i) { partials[i] = as_float(arrived ? bits[i] : ~0u); });
}

}  // namespace trtar
