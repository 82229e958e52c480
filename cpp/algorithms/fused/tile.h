// A tile is the rows that one block finishes in a round. The block's warps take a row's chunks
// side by side.
#pragma once

#include "epilogues/epilogue.h"
#include "protocol/call.h"

namespace trtar {

template <typename Index>
struct Tile {
  // Tiles past the tensor's end have no rows.
  TRTAR_FN Tile(const trtar_fused_args& args, Index number)
      : first_row(number * args.tile_rows), rows(args.tile_rows) {
    const Index end = args.rows;
    if (first_row + rows > end) rows = first_row < end ? end - first_row : 0;
  }

  Index first_row;
  uint32_t rows;
};

// Calls `body(chunk)` for this warp's chunks of a row.
template <typename Body>
TRTAR_FN void each_chunk(const trtar_fused_args& args, Body body) {
  TRTAR_NO_UNROLL
  for (uint32_t chunk = warp(); chunk < args.row_chunks; chunk += warps()) body(chunk);
}

// Calls `body(chunk)` for the chunks of a tile that this rank sums, which count from the tile's
// start. They go round-robin to the ranks. Each block starts at another rank, so that tiles of few
// chunks load the links evenly. A rank's chunks may all lie in a few columns, so they are spread
// over the warps by their order and not by column.
template <typename Call, typename Body>
TRTAR_FN void each_own_chunk(const Call& call, uint32_t chunks, Body body) {
  const uint32_t ranks = call.world_size();
  const uint32_t first = (call.rank() + ranks - call.worker() % ranks) % ranks;
  TRTAR_NO_UNROLL
  for (uint32_t chunk = first + warp() * ranks; chunk < chunks; chunk += warps() * ranks)
    body(chunk);
}

template <typename Call>
TRTAR_FN uint32_t owner_of(const Call& call, uint32_t chunk) {
  return (chunk + call.worker()) % call.world_size();
}

// Two banks save a second barrier: a fast warp fills one while a slow one still reads the other.
struct SharedPartials {
  float banks[2][TRTAR_MAX_PARTIALS][TRTAR_MAX_ROW_CHUNKS];
};

// Takes a block's tiles through the epilogue, with one block barrier for up to `kBatch` rows. With
// `kEarly`, the parameters are loaded before the fetch, which hides their latency but takes
// registers.
template <typename T, typename Tensor, uint32_t kBatch, bool kEarly = true>
class TileWriter {
 public:
  using Index = typename Tensor::Index;
  using Batch = Packet[kBatch];

  TRTAR_FN explicit TileWriter(const trtar_fused_args& args) : rows_{args}, epilogue_(args) {}

  // `fetch(row, count, column, batch)` gives the new residual's packets of one column, in `count`
  // rows from that row of the tile. They are stored too, unless they are `kInPlace` already.
  //
  // Every tile starts in the same bank, so a block barrier must lie between two. Carrying the bank
  // from one to the next would take a register while the terms are polled.
  template <bool kInPlace = false, typename Fetch>
  TRTAR_FN void write(Tile<Index> tile, Fetch fetch) const {
    const uint32_t chunks = rows_.args.row_chunks;
    const uint32_t step = chunks * kBatch <= TRTAR_MAX_ROW_CHUNKS ? kBatch : 1;
    TRTAR_NO_UNROLL
    for (uint32_t row = 0, bank = 0; row < tile.rows; row += step, bank ^= 1) {
      const uint32_t count = smaller(step, tile.rows - row);
      PerLane<Batch> held{};
      PerLane<Parameters> parameters{};
      if (kEarly) load(parameters, warp());

      each_chunk(rows_.args, [&](uint32_t chunk) {
        each_lane([&](uint32_t lane) {
          const uint32_t column = chunk * kLanes + lane;
          unrolled<kBatch>([&](uint32_t i) { held[lane][i] = {}; });
          if (rows_.has_column(column)) fetch(row, count, column, held[lane]);
          if (kInPlace) return;
          each_of(count, [&](uint32_t i) {
            rows_.new_residual(tile.first_row + row + i).store(column, held[lane][i]);
          });
        });
        each_of(count, [&](uint32_t i) {
          epilogue_.reduce_chunk(
              chunk, [&](uint32_t lane) { return held[lane][i]; },
              [&](const auto& partials) { put(bank, i * chunks + chunk, partials); });
        });
      });
      if (!kEarly) load(parameters, warp());
      block_sync();
      finish(bank, tile.first_row + row, count, held, parameters);
    }
  }

 private:
  using Parameters = typename Epilogue<T, Tensor>::Parameters;

  template <typename Body>
  static TRTAR_FN void each_of(uint32_t count, Body body) {
    unrolled<kBatch>([&](uint32_t i) {
      if (i == 0 || i < count) body(i);
    });
  }

  template <uint32_t kCount>
  static TRTAR_FN void put(uint32_t bank, uint32_t chunk, const float (&partials)[kCount]) {
    auto& shared = block_shared<SharedPartials>().banks[bank];
    if (leads_warp()) unrolled<kCount>([&](uint32_t i) { shared[i][chunk] = partials[i]; });
  }

  template <uint32_t kCount>
  static TRTAR_FN void get(uint32_t bank, uint32_t chunk, float (&partials)[kCount]) {
    const auto& shared = block_shared<SharedPartials>().banks[bank];
    unrolled<kCount>([&](uint32_t i) { partials[i] = shared[i][chunk]; });
  }

  TRTAR_FN void load(PerLane<Parameters>& parameters, uint32_t chunk) const {
    each_lane(
        [&](uint32_t lane) { parameters[lane] = epilogue_.parameters(chunk * kLanes + lane); });
  }

  // A row with no more chunks than the block has warps is still in `held`. For a longer one, each
  // thread reads back what it has fetched itself, which needs no barrier.
  //
  // Three things here save registers. Rows and chunks share one loop, since out of a loop over rows
  // the compiler would hoist every address of a column. The parameters are loaded again for each
  // row, from L1. And the batch moves down by a row, since a variable index would put it on the
  // stack.
  TRTAR_FN void finish(uint32_t bank, Index first_row, uint32_t count, PerLane<Batch>& held,
                       PerLane<Parameters>& parameters) const {
    const uint32_t chunks = rows_.args.row_chunks;
    if (warp() >= chunks) return;
    Statistics statistics{};
    TRTAR_NO_UNROLL
    for (uint32_t i = 0, chunk = warp();; load(parameters, chunk)) {
      if (afresh(chunk) < warps()) {
        statistics = epilogue_.reduce_row(
            [&](uint32_t other, auto& partials) { get(bank, i * chunks + other, partials); });
      }
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk * kLanes + lane;
        if (chunks > warps()) held[lane][0] = rows_.new_residual(first_row + i).load(column);
        epilogue_.finish(first_row + i, column, held[lane][0], statistics, parameters[lane]);
        TRTAR_UNROLL
        for (uint32_t next = 1; next < kBatch; ++next) held[lane][next - 1] = held[lane][next];
      });
      const bool ends_row = chunk + warps() >= chunks;
      chunk = ends_row ? warp() : chunk + warps();
      if ((i += ends_row) == count) return;
    }
  }

  const Rows<Tensor> rows_;
  const Epilogue<T, Tensor> epilogue_;
};

}  // namespace trtar
