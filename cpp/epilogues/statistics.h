// What the norms have in common: how a row is reduced, and what comes of it.
//
// Values are added in sequence within a packet, in a tree over a chunk, in sequence over every 32nd
// chunk, and in a tree again. That order depends only on the row's length, so a row gets the same
// bits from every kernel and in any batch. The build forbids the compilers to fuse a product with a
// sum, so only an explicit `fmaf` does, on a GPU and on the host device alike.
#pragma once

#include <cmath>

#include "protocol/chunk.h"

namespace trtar {

// All that a norm makes of a row. A center of 0 and an offset of -0 change no bit of a product.
struct Statistics {
  TRTAR_FN float normalised(float x) const { return fmaf(x - center, scale, offset); }

  float center, scale, offset;
};

// Calls `body(chunk)` for the chunks of a row that this lane adds in sequence.
template <typename Body>
TRTAR_FN void each_chunk_of_lane(const trtar_fused_args& args, uint32_t lane, Body body) {
  TRTAR_NO_UNROLL
  for (uint32_t chunk = lane; chunk < args.row_chunks; chunk += kLanes) body(chunk);
}

// For a norm that reduces each chunk to one float.
template <typename Get>
TRTAR_FN float sum_of_partials(const trtar_fused_args& args, Get get) {
  return sum_over_lanes([&](uint32_t lane) {
    float total = 0;
    each_chunk_of_lane(args, lane, [&](uint32_t chunk) {
      float partial[1];
      get(chunk, partial);
      total += partial[0];
    });
    return total;
  });
}

}  // namespace trtar
