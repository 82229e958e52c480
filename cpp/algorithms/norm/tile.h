// A tile is the rows that one block normalises in a round. The block's warps take a row's chunks
// side by side.
#pragma once

#include "algorithms/norm/arithmetic.h"
#include "protocol/call.h"

namespace trtar {

template <typename Index>
struct Tile {
  // Tiles past the tensor's end have no rows.
  TRTAR_FN Tile(const trtar_norm_args& args, Index number)
      : first_row(number * args.tile_rows), rows(args.tile_rows) {
    const Index end = args.rows;
    if (first_row + rows > end) rows = first_row < end ? end - first_row : 0;
  }

  Index first_row;
  uint32_t rows;
};

// Calls `body(chunk)` for this warp's chunks of a row.
template <typename Body>
TRTAR_FN void each_chunk(const trtar_norm_args& args, Body body) {
  TRTAR_NO_UNROLL
  for (uint32_t chunk = warp(); chunk < args.row_chunks; chunk += warps()) body(chunk);
}

// Writes both outputs of a block's tiles, with one block barrier for up to `kBatch` rows. With
// `kEarlyWeight`, the weight is loaded before the fetch, which hides its latency but takes
// registers.
template <typename T, typename Tensor, uint32_t kBatch, bool kEarlyWeight = true>
class TileWriter {
 public:
  using Index = typename Tensor::Index;
  using Batch = Packet[kBatch];

  TRTAR_FN explicit TileWriter(const trtar_norm_args& args) : norm_(args) {}

  // `fetch(row, count, column, batch)` gives the new residual's packets of one column, in `count`
  // rows from that row of the tile.
  template <typename Fetch>
  TRTAR_FN void write(Tile<Index> tile, Fetch fetch) {
    const uint32_t chunks = norm_.args.row_chunks;
    const uint32_t step = chunks * kBatch <= TRTAR_MAX_ROW_CHUNKS ? kBatch : 1;
    TRTAR_NO_UNROLL
    for (uint32_t row = 0; row < tile.rows; row += step) {
      const uint32_t count = smaller(step, tile.rows - row);
      // Two banks save a second barrier: a fast warp fills one while a slow one still reads the
      // other.
      float* squares = block_shared<Squares>().banks[bank_ ^= 1];
      PerLane<Batch> held{};
      PerLane<Packet> weight{};
      if (kEarlyWeight) load_weight(weight);

      each_chunk(norm_.args, [&](uint32_t chunk) {
        each_lane([&](uint32_t lane) {
          const uint32_t column = chunk * kLanes + lane;
          unrolled<kBatch>([&](uint32_t i) { held[lane][i] = {}; });
          if (norm_.has_column(column)) fetch(row, count, column, held[lane]);
          each_of(count, [&](uint32_t i) {
            norm_.new_residual(tile.first_row + row + i).store(column, held[lane][i]);
          });
        });
        each_of(count, [&](uint32_t i) {
          const float total =
              sum_over_lanes([&](uint32_t lane) { return norm_.squares(held[lane][i]); });
          if (leads_warp()) squares[i * chunks + chunk] = total;
        });
      });
      write_normed(tile.first_row + row, count, squares, held, weight);
    }
  }

 private:
  struct Squares {
    float banks[2][TRTAR_MAX_ROW_CHUNKS];
  };

  template <typename Body>
  static TRTAR_FN void each_of(uint32_t count, Body body) {
    unrolled<kBatch>([&](uint32_t i) {
      if (i == 0 || i < count) body(i);
    });
  }

  TRTAR_FN void load_weight(PerLane<Packet>& weight) const {
    each_lane([&](uint32_t lane) { weight[lane] = norm_.weight(warp() * kLanes + lane); });
  }

  // A row with no more chunks than the block has warps is still in `held`. For a longer one, each
  // thread reads back what it stored itself, which needs no barrier.
  TRTAR_FN void write_normed(Index first_row, uint32_t count, const float* squares,
                             PerLane<Batch>& held, PerLane<Packet>& weight) const {
    const uint32_t chunks = norm_.args.row_chunks;
    if (!kEarlyWeight) load_weight(weight);
    block_sync();
    float scales[kBatch] = {};
    each_of(count, [&](uint32_t i) {
      scales[i] = norm_.scale([&](uint32_t chunk) { return squares[i * chunks + chunk]; });
    });
    each_chunk(norm_.args, [&](uint32_t chunk) {
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk * kLanes + lane;
        if (chunks > warps()) {
          weight[lane] = norm_.weight(column);
          each_of(count, [&](uint32_t i) {
            held[lane][i] = norm_.new_residual(first_row + i).load(column);
          });
        }
        each_of(count, [&](uint32_t i) {
          const Packet normed = norm_.scaled(held[lane][i], scales[i], weight[lane]);
          norm_.normed(first_row + i).store(column, normed);
        });
      });
    });
  }

  const Norm<T, Tensor> norm_;
  uint32_t bank_ = 0;
};

}  // namespace trtar
