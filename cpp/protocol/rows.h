// The tensors of a fused call, row by row. A column is one packet of a row.
#pragma once

#include "protocol/chunk.h"
#include "protocol/tensor.h"

namespace trtar {

// `Tensor` views one row.
template <typename Tensor>
struct Rows {
  using Index = typename Tensor::Index;

  TRTAR_FN bool has_column(uint32_t column) const {
    return column * uint32_t{sizeof(Packet)} < args.row_bytes;
  }

  TRTAR_FN Tensor input(Index row) const { return of(args.call.input, row); }
  TRTAR_FN Tensor new_residual(Index row) const { return of(args.new_residual, row); }

  // A row of any tensor with the input's shape and type.
  TRTAR_FN Tensor of(const void* tensor, Index row) const {
    return {static_cast<const char*>(tensor) + uint64_t{row} * args.row_bytes, args.row_bytes};
  }

  const trtar_fused_args& args;
};

}  // namespace trtar
