// One-shot with an epilogue. A block sends its tile to every peer, and finishes the sums as they
// come. Slot r holds rank r's packets.
#pragma once

#include "algorithms/fused/tile.h"
#include "protocol/lamport.h"
#include "protocol/sample.h"

namespace trtar {

template <typename T>
struct FusedOneShot : SampledCollective<T> {
  static constexpr uint32_t kSlotsPerRank = 1;
  static constexpr bool kSharded = false;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    using Index = typename Call::Index;
    // With up to four ranks' terms there are registers to spare, so the residual and the parameters
    // can be loaded before the wait, which hides their latency. With two, a second row fits too.
    constexpr bool kHasRoom = Call::kWidth <= 4;
    constexpr uint32_t kBatch = Call::kWidth == 2 ? 2 : 1;
    const Rows<typename Call::Tensor> rows{args};
    const Epilogue<T, typename Call::Tensor> epilogue(args);
    const TileWriter<T, typename Call::Tensor, kBatch, kHasRoom> writer(args);
    LamportBuffer lamport(call, kSlotsPerRank);
    auto offset = [&](uint32_t row, uint32_t column) {
      return (call.worker() * args.tile_rows + row) * args.row_chunks * kLanes + column;
    };
    call.begin();

    lamport.each_round([&](Index round) {
      const Tile<Index> tile(args, round * call.workers() + call.worker());
      each_chunk(args, [&](uint32_t chunk) {
        each_lane([&](uint32_t lane) {
          const uint32_t column = chunk * kLanes + lane;
          TRTAR_NO_UNROLL
          for (uint32_t row = 0; row < tile.rows && rows.has_column(column); ++row) {
            const Sanitised own(rows.input(tile.first_row + row).load(column));
            call.clear_to_send();
            lamport.send_to_all(0, offset(row, column), own);
          }
        });
      });
      if (round == 0) send_sample<T>(call, args);
      writer.write(tile, [&](uint32_t first, uint32_t count, uint32_t column, auto& totals) {
        each_of<kBatch>(count, [&](uint32_t i) {
          const Index row = tile.first_row + first + i;
          const Sanitised own(rows.input(row).load(column));
          Packet residual = epilogue.residual(row).load_if(kHasRoom, column);
          Packet terms[Call::kWidth];
          lamport.receive_from_all(0, offset(first + i, column), own, terms);
          pdl_trigger();
          const Widened<T> summed = wide_sum<T>(terms, call.world_size());
          if (!kHasRoom) residual = epilogue.residual(row).load(column);
          totals[i] = epilogue.add(summed, column, residual);
        });
      });
    });
  }
};

}  // namespace trtar
