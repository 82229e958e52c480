// The tensors of a fused call, row by row. A column is one packet of a row.
#pragma once

#include "protocol/chunk.h"
#include "protocol/tensor.h"

namespace trtar {

// Calls `body(i)` for the `count` rows of a batch, which has from one to `kBatch`. The loop is
// unrolled, so that the batch stays in registers.
template <uint32_t kBatch, typename Body>
TRTAR_FN void each_of(uint32_t count, Body body) {
  TRTAR_UNROLL
  for (uint32_t i = 0; i < kBatch; ++i) {
    if (i == 0 || i < count) body(i);
  }
}

// `Tensor` views one row.
template <typename Tensor>
struct Rows {
  using Index = typename Tensor::Index;

  TRTAR_FN bool has_column(uint32_t column) const { return of(nullptr, 0).has(column); }

  TRTAR_FN Tensor input(Index row) const { return of(args.call.input, row); }
  TRTAR_FN Tensor new_residual(Index row) const { return of(args.new_residual, row); }

  // A row of any tensor with the input's shape and type.
  TRTAR_FN Tensor of(const void* tensor, Index row) const {
    return {static_cast<const char*>(tensor) + uint64_t{row} * args.row_bytes, args.row_bytes};
  }

  const trtar_fused_args& args;
};

}  // namespace trtar
