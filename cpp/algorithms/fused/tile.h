// A tile is the rows that one block finishes in a round. The block's warps take a row's chunks
// side by side.
#pragma once

#include "algorithms/fused/partials.h"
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

// Takes a block's tiles through the epilogue, `kBatch` rows at a time. With `kEarly`, the
// parameters are loaded before the fetch, which hides their latency but takes registers.
template <typename T, typename Tensor, uint32_t kBatch, bool kEarly = true>
class TileWriter {
 public:
  using Index = typename Tensor::Index;
  using Batch = Packet[kBatch];

  TRTAR_FN explicit TileWriter(const trtar_fused_args& args) : rows_{args}, epilogue_(args) {}

  // `fetch(row, count, column, batch)` gives the new residual's packets of one column, in `count`
  // rows from that row of the tile. They are stored too, unless they are `kInPlace` already.
  template <bool kInPlace = false, typename Fetch>
  TRTAR_FN void write(Tile<Index> tile, Fetch fetch) const {
    const uint32_t chunks = rows_.args.row_chunks;
    const uint32_t step = chunks * kBatch <= TRTAR_MAX_ROW_CHUNKS ? kBatch : 1;
    TRTAR_NO_UNROLL
    for (uint32_t row = 0; row < tile.rows; row += step) {
      const uint32_t count = smaller(step, tile.rows - row);
      PerLane<Batch> held{};
      PerLane<Parameters> parameters{};
      if (kEarly) load(parameters);

      each_chunk(rows_.args, [&](uint32_t chunk) {
        each_lane([&](uint32_t lane) {
          const uint32_t column = chunk * kLanes + lane;
          unrolled<kBatch>([&](uint32_t i) { held[lane][i] = {}; });
          if (!rows_.has_column(column)) return;
          fetch(row, count, column, held[lane]);
          if (kInPlace) return;
          each_of<kBatch>(count, [&](uint32_t i) {
            rows_.new_residual(tile.first_row + row + i).store(column, held[lane][i]);
          });
        });
        each_of<kBatch>(count, [&](uint32_t i) {
          epilogue_.reduce_chunk(
              chunk, [&](uint32_t lane) { return held[lane][i]; },
              [&](const auto& partials) { shared().partials.put(i * chunks + chunk, partials); });
        });
      });
      if (!kEarly) load(parameters);
      reduce_rows(count);
      finish(tile.first_row + row, count, held, parameters);
    }
  }

 private:
  using Parameters = typename Epilogue<T, Tensor>::Parameters;

  struct Shared {
    SharedPartials partials;
    Statistics statistics[kBatch];
  };

  static TRTAR_FN Shared& shared() { return block_shared<Shared>(); }

  TRTAR_FN void load(PerLane<Parameters>& parameters) const {
    each_lane(
        [&](uint32_t lane) { parameters[lane] = epilogue_.parameters(warp() * kLanes + lane); });
  }

  // One warp reduces each row, which costs a second barrier but spares all the others that work.
  // Each barrier also keeps the next batch from overwriting what is read before it.
  TRTAR_FN void reduce_rows(uint32_t count) const {
    block_sync();  // after the partials
    TRTAR_NO_UNROLL
    for (uint32_t i = warp(); i < count; i += warps()) {
      const Statistics statistics = epilogue_.reduce_row([&](uint32_t chunk, auto& partials) {
        shared().partials.get(i * rows_.args.row_chunks + chunk, partials);
      });
      if (leads_warp()) shared().statistics[i] = statistics;
    }
    block_sync();  // after the statistics
  }

  // Volatile, since the compiler would otherwise keep those of a whole batch in registers.
  static TRTAR_FN Statistics statistics_of(uint32_t i) {
    const volatile Statistics& stored = shared().statistics[i];
    return {stored.center, stored.scale, stored.offset};
  }

  // A row with no more chunks than the block has warps is still in `held`. For a longer one, each
  // thread reads back what it has fetched itself, which needs no barrier.
  TRTAR_FN void finish(Index first_row, uint32_t count, PerLane<Batch>& held,
                       PerLane<Parameters>& parameters) const {
    each_chunk(rows_.args, [&](uint32_t chunk) {
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk * kLanes + lane;
        if (!rows_.has_column(column)) return;
        // Out of this loop, the compiler would hoist the address of every row.
        const Index first = afresh(first_row);
        if (rows_.args.row_chunks > warps()) {
          parameters[lane] = epilogue_.parameters(column);
          each_of<kBatch>(count, [&](uint32_t i) {
            held[lane][i] = rows_.new_residual(first + i).load(column);
          });
        }
        epilogue_.finish(
            first, count, column, held[lane], [](uint32_t i) { return statistics_of(i); },
            parameters[lane]);
      });
    });
  }

  const Rows<Tensor> rows_;
  const Epilogue<T, Tensor> epilogue_;
};

}  // namespace trtar
