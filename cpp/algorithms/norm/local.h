// The residual and the norm alone, which follow an all-reduce by the ring or by NCCL. Each block
// takes one tile.
#pragma once

#include "algorithms/norm/tile.h"

namespace trtar {

template <typename T>
TRTAR_FN void norm_locally(const trtar_norm_args& args) {
  const Norm<T, AnyTensor> norm(args);
  const Tile<uint64_t> tile(args, block());
  TileWriter<T, AnyTensor, 1>(args).write(
      tile, [&](uint32_t row, uint32_t, uint32_t column, Packet(&total)[1]) {
        const Packet summed = norm.input(tile.first_row + row).load(column);
        const Packet residual = norm.residual(tile.first_row + row).load(column);
        total[0] = norm.with_addends(Widened<T>(summed), norm.bias(column), residual);
      });
}

}  // namespace trtar
