// LayerNorm: (x - mean) / sqrt(variance + eps).
//
// With a mean of 1000 and a variance of 1, mean(x^2) - mean(x)^2 would keep four of float32's 24
// bits. Taking the row's mean first would need a second barrier. So each chunk measures its values
// from a center of its own, and the chunks' sums are moved to a common center afterwards. A center
// is only a rounded mean, and the sum of the deviations from it holds the rest of the mean.
#pragma once

#include "epilogues/statistics.h"
#include "protocol/sum.h"

namespace trtar {

// Of `count` values: the sum of x - center, and the sum of its square.
struct Moments {
  TRTAR_FN Moments about(float other) const {
    const float distance = center - other, moved = fmaf(count, distance, sum);
    return {count, other, moved, fmaf(distance, sum + moved, squares)};
  }

  float count, center, sum, squares;
};

// With `kWhole`, a row ends with a whole packet.
template <typename T, bool kWhole>
struct LayerNorm {
  template <typename PacketOf, typename Put>
  TRTAR_FN void reduce_chunk(uint32_t chunk, PacketOf packet_of, Put put) const {
    const uint32_t count = elements_in(chunk);
    const float total = sum_over_lanes([&](uint32_t lane) {
      const Widened<T> wide(packet_of(lane));
      float of_packet = 0;
      TRTAR_UNROLL
      for (const float value : wide.values) of_packet += value;
      return of_packet;
    });
    // A division calls a subroutine, for which the callers have no registers to spare.
    const bool is_last = chunk + 1 == args.row_chunks;
    const float center =
        total * (is_last ? args.epilogue.inverse_last_chunk : 1.f / (kLanes * kElements));
    PerLane<Moments> own{};
    each_lane([&](uint32_t lane) {
      const Widened<T> wide(packet_of(lane));
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kElements; ++i) {
        // The zeros past a row's end add nothing to `total`, but they do deviate.
        if (lane * kElements + (kWhole ? 0 : i) >= count) continue;
        const float deviation = wide.values[i] - center;
        own[lane].sum += deviation;
        own[lane].squares = fmaf(deviation, deviation, own[lane].squares);
      }
    });
    const float partials[] = {center, sum_over_lanes([&](uint32_t lane) { return own[lane].sum; }),
                              sum_over_lanes([&](uint32_t lane) { return own[lane].squares; })};
    put(partials);
  }

  template <typename Get>
  TRTAR_FN Statistics reduce_row(Get get) const {
    const float inverse = args.epilogue.inverse_hidden;
    PerLane<Moments> own{};
    each_lane([&](uint32_t lane) {
      each_chunk_of_lane(args, lane, [&](uint32_t chunk) {
        float partials[3];
        get(chunk, partials);
        const Moments next{float(elements_in(chunk)), partials[0], partials[1], partials[2]};
        const Moments before = own[lane].about(next.center);
        own[lane] = {before.count + next.count, next.center, before.sum + next.sum,
                     before.squares + next.squares};
      });
    });
    const float center =
        inverse * sum_over_lanes([&](uint32_t lane) { return own[lane].center * own[lane].count; });
    each_lane([&](uint32_t lane) { own[lane] = own[lane].about(center); });
    const float rest = inverse * sum_over_lanes([&](uint32_t lane) { return own[lane].sum; });
    const float squares = sum_over_lanes([&](uint32_t lane) { return own[lane].squares; });
    // Rounding may leave a constant row's variance just below zero. `fmaxf` would also hide a NaN.
    const float variance = fmaf(-rest, rest, squares * inverse);
    const float scale = 1 / sqrtf((variance < 0 ? 0 : variance) + args.epilogue.eps);
    return {center, scale, -rest * scale};
  }

  TRTAR_FN uint32_t elements_in(uint32_t chunk) const {
    return smaller(args.epilogue.hidden - chunk * kLanes * kElements, kLanes * kElements);
  }

  static constexpr uint32_t kElements = Widened<T>::kCount;
  const trtar_fused_args& args;
};

}  // namespace trtar
