// Epilogues with no sum. Each block takes one tile.
#pragma once

#include "algorithms/fused/tile.h"

namespace trtar {

// It follows an all-reduce by the ring or by NCCL.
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

// The norm alone, before a product of many tokens. Its input stands for the new residual.
template <typename T>
TRTAR_FN void norm_rows(const trtar_fused_args& args) {
  constexpr uint32_t kBatch = 4;
  const Rows<AnyTensor> rows{args};
  const Tile<uint64_t> tile(args, block());
  pdl_wait();
  pdl_trigger();
  TileWriter<T, AnyTensor, kBatch>(args).template write<true>(
      tile, [&](uint32_t row, uint32_t count, uint32_t column, Packet(&batch)[kBatch]) {
        each_of<kBatch>(count, [&](uint32_t i) {
          batch[i] = rows.input(tile.first_row + row + i).load(column);
        });
      });
}

}  // namespace trtar
