// RMSNorm: x / sqrt(mean(x^2) + eps). A chunk is reduced to its sum of squares.
#pragma once

#include "epilogues/statistics.h"
#include "protocol/sum.h"

namespace trtar {

TRTAR_FN Statistics rms_norm_statistics(float squares, float inverse_count, float eps) {
  return {0, 1 / sqrtf(fmaf(squares, inverse_count, eps)), -0.f};
}

template <typename T>
struct RmsNorm {
  template <typename PacketOf, typename Put>
  TRTAR_FN void reduce_chunk(uint32_t, PacketOf packet_of, Put put) const {
    const float squares[] = {sum_over_lanes([&](uint32_t lane) {
      const Widened<T> wide(packet_of(lane));
      float total = 0;
      TRTAR_UNROLL
      for (const float value : wide.values) total = fmaf(value, value, total);
      return total;
    })};
    put(squares);
  }

  template <typename Get>
  TRTAR_FN Statistics reduce_row(Get get) const {
    const float squares = sum_of_partials(args, get);
    return rms_norm_statistics(squares, args.epilogue.inverse_hidden, args.epilogue.eps);
  }

  const trtar_fused_args& args;
};

}  // namespace trtar
