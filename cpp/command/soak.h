// Makes and checks the data of `trt-allreduce soak` on the device. It shares no code with the
// collectives, so that a bug in them cannot hide itself.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar::soak {

// Calls `body` with a zero of the piece's type.
template <typename Body>
TRTAR_FN void with_type(const trtar_soak_piece& piece, Body body) {
  if (piece.dtype == TRTAR_SOAK_FLOAT16) body(__half{});
  if (piece.dtype == TRTAR_SOAK_BFLOAT16) body(__nv_bfloat16{});
  if (piece.dtype == TRTAR_SOAK_FLOAT32) body(float{});
}

// An element of a rank's input. Signs and magnitudes vary, so that a sum in the wrong order has
// other bits. Ring and NCCL may add in any order, so they get small integers, whose sums are exact.
template <typename T>
TRTAR_FN T term(const trtar_soak_args& args, uint32_t piece, uint32_t rank, uint32_t element) {
  uint32_t x = (args.seed + piece * TRTAR_MAX_RANKS + rank) * 0x9e3779b1 ^ element * 0x7feb352d;
  x = (x ^ x >> 15) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  if (args.pieces[piece].any_order) return T(float(int32_t(x) >> 26));
  return T(float(int32_t(x)) * as_float((127 - 24 - (x >> 8) % 16) << 23));
}

template <typename T>
TRTAR_FN bool same_bits(T a, T b) {
  return as_bits(float(a)) == as_bits(float(b));
}

// Calls `body(index, piece, element, zero)` for this thread's elements.
template <typename Body>
TRTAR_FN void each_element(const trtar_soak_args& args, Body body) {
  for (uint32_t index = block(); index < args.piece_count; index += blocks()) {
    const trtar_soak_piece piece = args.pieces[index];
    with_type(piece, [&](auto zero) {
      for (uint32_t i = thread(); i < piece.count; i += threads()) body(index, piece, i, zero);
    });
  }
}

TRTAR_FN void fill(const trtar_soak_args& args) {
  each_element(args, [&](uint32_t index, const trtar_soak_piece& piece, uint32_t i, auto zero) {
    using T = decltype(zero);
    static_cast<T*>(piece.input)[i] = term<T>(args, index, args.rank, i);
  });
}

// Counts the right elements and not the wrong ones, so that a check which never ran cannot pass.
TRTAR_FN void check(const trtar_soak_args& args) {
  uint64_t right = 0;
  each_element(args, [&](uint32_t index, const trtar_soak_piece& piece, uint32_t i, auto zero) {
    using T = decltype(zero);
    const T own = term<T>(args, index, args.rank, i);
    const bool intact = same_bits(static_cast<const T*>(piece.input)[i], own);
    if (!piece.output) return void(right += intact);
    float sum = float(term<T>(args, index, 0, i));
    for (uint32_t rank = 1; rank < args.world_size; ++rank)
      sum += float(term<T>(args, index, rank, i));
    right += same_bits(static_cast<const T*>(piece.output)[i], T(sum)) &&
             (intact || piece.input == piece.output);
  });
  if (right) add_local(args.right, right);
}

}  // namespace trtar::soak
