// The epilogue alone, which follows an all-reduce by the ring or by NCCL. Each block takes one
// tile.
#pragma once

#include "algorithms/fused/tile.h"

namespace trtar {

template <typename T>
TRTAR_FN void finish_locally(const trtar_fused_args& args) {
  const Rows<AnyTensor> rows{args};
  const Epilogue<T, AnyTensor> epilogue(args);
  const Tile<uint64_t> tile(args, block());
  TileWriter<T, AnyTensor, 1>(args).write(
      tile, [&](uint32_t row, uint32_t, uint32_t column, Packet(&total)[1]) {
        const Packet summed = rows.input(tile.first_row + row).load(column);
        const Packet residual = epilogue.residual(tile.first_row + row).load(column);
        total[0] = epilogue.add(Widened<T>(summed), column, residual);
      });
}

}  // namespace trtar
