// Makes and checks the data of `trt-allreduce soak` on the device. It shares no code with the
// collectives, so that a bug in them cannot hide itself.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar::soak {

// Calls `body` with a zero of that type.
template <typename Body>
TRTAR_FN void with_type(uint32_t dtype, Body body) {
  if (dtype == TRTAR_SOAK_FLOAT16) body(__half{});
  if (dtype == TRTAR_SOAK_BFLOAT16) body(__nv_bfloat16{});
  if (dtype == TRTAR_SOAK_FLOAT32) body(float{});
}

// Signs and magnitudes vary, so that a sum in the wrong order has other bits. Ring and NCCL may add
// in any order, so they get small integers, whose sums are exact.
template <typename T>
TRTAR_FN float term(uint32_t series, uint32_t source, uint32_t element, bool any_order) {
  uint32_t x = (series * 256 + source) * 0x9e3779b1 ^ element * 0x7feb352d;
  x = (x ^ x >> 15) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  if (any_order) return float(int32_t(x) >> 26);
  return float(T(float(int32_t(x)) * as_float((127 - 24 - (x >> 8) % 16) << 23)));
}

template <typename T>
TRTAR_FN T value_of(const trtar_soak_args& args, const trtar_soak_piece& piece, uint32_t i) {
  auto of = [&](uint32_t series, uint32_t source) {
    return term<T>(args.seed + series, source, piece.first + i, piece.any_order);
  };
  if (piece.source <= TRTAR_SOAK_SHARED) return T(of(piece.series, piece.source));
  float sum = of(piece.series, 0);
  for (uint32_t rank = 1; rank < args.world_size; ++rank) sum += of(piece.series, rank);
  if (piece.source == TRTAR_SOAK_NEW_RESIDUAL) sum += of(piece.series + 1, TRTAR_SOAK_SHARED);
  return T(sum);
}

// Calls `body(element, value, tolerance)` for this thread's elements of the pieces that have `flag`
// set.
template <typename Body>
TRTAR_FN void each_element(const trtar_soak_args& args, bool trtar_soak_piece::* flag, Body body) {
  for (uint32_t index = block(); index < args.piece_count; index += blocks()) {
    if (!(args.pieces[index].*flag)) continue;
    const trtar_soak_piece piece = args.pieces[index];
    with_type(piece.dtype, [&](auto zero) {
      using T = decltype(zero);
      for (uint32_t i = thread(); i < piece.count; i += threads())
        body(static_cast<T*>(piece.at)[i], value_of<T>(args, piece, i), piece.tolerance);
    });
  }
}

TRTAR_FN double read(const void* tensor, uint32_t dtype, uint64_t index) {
  float value = 0;
  with_type(dtype,
            [&](auto zero) { value = float(static_cast<const decltype(zero)*>(tensor)[index]); });
  return value;
}

// How many elements of a row are within one rounding of its norm in float64.
TRTAR_FN uint32_t count_normed(const trtar_soak_norm& norm, uint64_t start) {
  auto x = [&](uint32_t i) { return read(norm.new_residual, norm.dtype, start + i); };
  double center = 0, variance = 0;
  for (uint32_t i = 0; norm.shift && i < norm.hidden; ++i) center += x(i);
  center /= norm.hidden;
  for (uint32_t i = 0; i < norm.hidden; ++i) variance += (x(i) - center) * (x(i) - center);
  const double scale = 1 / sqrt(variance / norm.hidden + norm.eps);
  uint32_t right = 0;
  for (uint32_t i = 0; i < norm.hidden; ++i) {
    const double weight = read(norm.weight, norm.weight_dtype, i) + norm.weight_offset;
    const double product = (x(i) - center) * scale * weight;
    double wanted = product + (norm.shift ? read(norm.shift, norm.weight_dtype, i) : 0), got;
    // The kernel's arithmetic is in float32, and its error survives a shift that cancels the
    // product.
    double error = 0x1p-20 * (fabs(product) + fabs(weight) + fabs(wanted));
    if (norm.out_scale != 0) {
      got = float(static_cast<const __nv_fp8_e4m3*>(norm.normed)[start + i]);
      wanted = fmin(fmax(wanted / norm.out_scale, -448.0), 448.0);
      error = error / norm.out_scale + 0x1p-4 * fmax(fabs(wanted), 0x1p-6);
    } else {
      got = read(norm.normed, norm.dtype, start + i);
      if (norm.dtype == TRTAR_SOAK_FLOAT16) error += 0x1p-11 * fmax(fabs(wanted), 0x1p-14);
      if (norm.dtype == TRTAR_SOAK_BFLOAT16) error += 0x1p-8 * fabs(wanted);
    }
    right += fabs(got - wanted) <= error;
  }
  return right;
}

TRTAR_FN void fill(const trtar_soak_args& args) {
  each_element(args, &trtar_soak_piece::filled,
               [](auto& element, auto value, float) { element = value; });
}

// Counts the right elements and not the wrong ones, so that a check which never ran cannot pass.
TRTAR_FN void check(const trtar_soak_args& args) {
  uint64_t right = 0;
  each_element(args, &trtar_soak_piece::checked, [&](float element, float value, float tolerance) {
    right += tolerance ? fabsf(element - value) <= tolerance : as_bits(element) == as_bits(value);
  });
  for (uint32_t index = block(); index < args.norm_count; index += blocks()) {
    const trtar_soak_norm& norm = args.norms[index];
    for (uint64_t row = thread(); row < norm.rows; row += threads())
      right += count_normed(norm, row * norm.hidden);
  }
  if (right) add_local(args.right, right);
}

}  // namespace trtar::soak
