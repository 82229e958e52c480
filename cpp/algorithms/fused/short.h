// One-shot with an epilogue, for a short call. Each warp takes one chunk, so there are no loops.
// Slot r holds rank r's packets.
//
// With `tile_rows` of 1, a block has a row. With 0, the rows are spread over many narrow blocks,
// since one multiprocessor would spend longer on many ranks' packets than the trip takes.
#pragma once

#include "algorithms/fused/partials.h"
#include "epilogues/epilogue.h"
#include "protocol/lamport.h"
#include "protocol/sample.h"

namespace trtar {

template <typename T>
struct FusedShort : SampledCollective<T> {
  static constexpr uint32_t kSlotsPerRank = 1;
  static constexpr bool kSharded = false, kHasOnePass = true, kHasLoops = false;

  // Instructions are cold at a launch, and a jump over the other form's code waits for L2. One body
  // for both forms measured up to 19% slower.
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    args.tile_rows == 0 ? run<true>(call, args) : run<false>(call, args);
  }

  template <bool kSpread, typename Call>
  static TRTAR_FN void run(Call& call, const trtar_fused_args& args) {
    // With up to four ranks' terms there are registers to spare, so the parameters can be loaded
    // before the wait, which hides their latency.
    constexpr bool kHasRoom = Call::kWidth <= 4;
    const Rows<typename Call::Tensor> rows{args};
    const Epilogue<T, typename Call::Tensor> epilogue(args);
    const uint32_t at = call.worker() * warps() + warp();
    const uint32_t row = kSpread ? at / args.row_chunks : call.worker();
    const uint32_t chunk = kSpread ? at - row * args.row_chunks : warp();
    auto each_column = [&](auto body) {
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk * kLanes + lane;
        if (row < args.rows && rows.has_column(column)) body(lane, column);
      });
    };
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    PerLane<Packet[1]> held{};
    PerLane<Packet> residual;
    PerLane<typename Epilogue<T, typename Call::Tensor>::Parameters> parameters;
    each_column([&](uint32_t lane, uint32_t column) {
      held[lane][0] = rows.input(row).load(column);
      residual[lane] = epilogue.residual(row).load(column);
    });
    Sample<T> sample(call, args);
    call.clear_to_send();
    if (row >= args.rows) return;

    each_column([&](uint32_t lane, uint32_t column) {
      lamport.send_to_all(0, at * kLanes + lane, Sanitised(held[lane][0]));
      if (kHasRoom) parameters[lane] = epilogue.parameters(column);
    });
    sample.send(call);
    each_column([&](uint32_t lane, uint32_t column) {
      Packet terms[Call::kWidth];
      lamport.receive_from_all(0, at * kLanes + lane, Sanitised(held[lane][0]), terms);
      held[lane][0] = epilogue.add(wide_sum<T>(terms, call.world_size()), column, residual[lane]);
    });

    SharedPartials& shared = block_shared<SharedPartials>();
    epilogue.reduce_chunk(
        chunk, [&](uint32_t lane) { return held[lane][0]; },
        [&](const auto& partials) {
          kSpread ? publish_partials(call, at, partials) : shared.put(chunk, partials);
        });
    each_column([&](uint32_t lane, uint32_t column) {
      if (!kHasRoom) parameters[lane] = epilogue.parameters(column);
      rows.new_residual(row).store(column, held[lane][0]);
    });
    if (!kSpread) block_sync();
    const Statistics statistics = epilogue.reduce_row([&](uint32_t other, auto& partials) {
      kSpread ? await_partials(call, at - chunk + other, partials) : shared.get(other, partials);
    });
    each_column([&](uint32_t lane, uint32_t column) {
      epilogue.finish(
          row, 1, column, held[lane], [&](uint32_t) { return statistics; }, parameters[lane]);
    });
  }
};

}  // namespace trtar
