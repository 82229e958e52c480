// LayerNorm: (x - mean) / sqrt(variance + eps).
//
// With a mean of 1000 and a variance of 1, mean(x^2) - mean(x)^2 would keep four of float32's 24
// bits. Taking the row's mean first would need another barrier. So each chunk measures its values
// from a center of its own, and the chunks' sums are moved to a common center afterwards. A center
// is only near the mean, and the sum of the deviations from it holds the rest.
#pragma once

#include "epilogues/statistics.h"
#include "protocol/sum.h"

namespace trtar {

// Of some values: the sum of x - center, and the sum of its square.
struct Moments {
  TRTAR_FN Moments about(float other, float count) const {
    const float distance = center - other, moved = fmaf(count, distance, sum);
    return {other, moved, fmaf(distance, sum + moved, squares)};
  }

  // Whether the center is so near the mean that the variance loses less than one bit by it.
  TRTAR_FN bool is_centered(float inverse_count) const {
    return 8 * (sum * inverse_count) * sum < squares;
  }

  float center, sum, squares;
};

// The warp's moments, given each lane's as `about(lane, center)`, and the inverse of their count.
//
// Activations have a mean that is small beside their spread, and a center of 0 then cancels less
// than one bit. Any other mean takes a second pass, as do squares that overflow.
template <typename About>
TRTAR_FN Moments centered_moments(float inverse, About about) {
  auto of_warp = [&](float center) {
    PerLane<Moments> own;
    each_lane([&](uint32_t lane) { own[lane] = about(lane, center); });
    return Moments{center, sum_over_lanes([&](uint32_t lane) { return own[lane].sum; }),
                   sum_over_lanes([&](uint32_t lane) { return own[lane].squares; })};
  };
  const Moments first = of_warp(0);
  if (__builtin_expect(first.is_centered(inverse), 1)) return first;
  return of_warp(first.sum * inverse);
}

TRTAR_FN Statistics layer_norm_statistics(Moments row, float inverse, float eps) {
  // Rounding may leave a constant row's variance just below zero. `fmaxf` would also hide a NaN.
  const float rest = inverse * row.sum, variance = fmaf(-rest, rest, row.squares * inverse);
  const float scale = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
  return {row.center, scale, -rest * scale};
}

// With `kWhole`, a row ends with a whole packet.
template <typename T, bool kWhole>
struct LayerNorm {
  template <typename PacketOf, typename Put>
  TRTAR_FN void reduce_chunk(uint32_t chunk, PacketOf packet_of, Put put) const {
    // A division calls a subroutine, for which the callers have no registers to spare.
    const bool is_last = chunk + 1 == args.row_chunks;
    const float inverse = is_last ? args.epilogue.inverse_last_chunk : 1.f / (kLanes * kElements);
    const Moments moments = centered_moments(inverse, [&](uint32_t lane, float center) {
      const Widened<T> wide(packet_of(lane));
      Moments own{center, -0.f, 0};
      TRTAR_UNROLL
      for (uint32_t i = 0; i < kElements; ++i) {
        // The zeros past a row's end must not deviate.
        const bool exists = lane * kElements + (kWhole ? 0 : i) < elements_in(chunk);
        const float deviation = wide.values[i] - (exists ? center : 0);
        own.sum += deviation;
        own.squares = fmaf(deviation, deviation, own.squares);
      }
      return own;
    });
    const float partials[] = {moments.center, moments.sum, moments.squares};
    put(partials);
  }

  template <typename Get>
  TRTAR_FN Statistics reduce_row(Get get) const {
    const float inverse = args.epilogue.inverse_hidden;
    const Moments row = centered_moments(inverse, [&](uint32_t lane, float center) {
      Moments own{center, 0, 0};
      each_chunk_of_lane(args, lane, [&](uint32_t chunk) {
        float partials[3];
        get(chunk, partials);
        const Moments moved =
            Moments{partials[0], partials[1], partials[2]}.about(center, elements_in(chunk));
        own.sum += moved.sum;
        own.squares += moved.squares;
      });
      return own;
    });
    return layer_norm_statistics(row, inverse, args.epilogue.eps);
  }

  TRTAR_FN uint32_t elements_in(uint32_t chunk) const {
    return smaller(args.epilogue.hidden - chunk * kLanes * kElements, kLanes * kElements);
  }

  static constexpr uint32_t kElements = Widened<T>::kCount;
  const trtar_fused_args& args;
};

}  // namespace trtar
