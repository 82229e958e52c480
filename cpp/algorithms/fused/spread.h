// One-shot with an epilogue, for one or two rows. A single multiprocessor would spend longer on a
// row's packets than the trip takes. So each warp of many blocks takes one chunk, and they share
// their partials through this rank's state. Slot r holds rank r's packets.
#pragma once

#include "epilogues/epilogue.h"
#include "protocol/lamport.h"

namespace trtar {

// Each word holds half of a float and 48 bits of the epoch, so it shows by itself that it is
// current. An entry may lie unused for any number of calls, but the epoch has only 47 bits and
// never wraps.
template <typename Call, uint32_t kCount>
TRTAR_FN void publish_partials(const Call& call, uint32_t chunk, const float (&partials)[kCount]) {
  const uint64_t stamp = (call.epoch + 1) << 16;
  unrolled<kCount>([&](uint32_t i) {
    const uint32_t bits = as_bits(partials[i]);
    store_system(&call.state.partials[i][chunk], Pair{stamp | bits >> 16, stamp | (bits & 0xffff)});
  });
}

template <typename Call, uint32_t kCount>
TRTAR_FN void await_partials(Call& call, uint32_t chunk, float (&partials)[kCount]) {
  const uint64_t stamp = (call.epoch + 1) << 16;
  uint32_t bits[kCount];
  const bool arrived = call.wait_for(call.rank(), [&] {
    uint64_t stale = 0;
    unrolled<kCount>([&](uint32_t i) {
      const Pair halves = load_system(&call.state.partials[i][chunk]);
      stale |= (halves.first ^ stamp) | (halves.second ^ stamp);
      bits[i] = halves.first << 16 | (halves.second & 0xffff);
    });
    return stale >> 16 == 0;
  });
  unrolled<kCount>([&](uint32_t i) { partials[i] = as_float(arrived ? bits[i] : ~0u); });
}

template <typename T>
struct FusedSpread : Collective {
  static constexpr uint32_t kSlotsPerRank = 1;
  static constexpr bool kSharded = false, kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    const Rows<typename Call::Tensor> rows{args};
    const Epilogue<T, typename Call::Tensor> epilogue(args);
    const uint32_t chunk = call.worker() * warps() + warp(), row = chunk / args.row_chunks;
    const uint32_t row_start = row * args.row_chunks, first_column = (chunk - row_start) * kLanes;
    auto each_column = [&](auto body) {
      each_lane([&](uint32_t lane) {
        if (row < args.rows && rows.has_column(first_column + lane))
          body(lane, first_column + lane);
      });
    };
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    PerLane<Packet> held{}, residual;
    each_column([&](uint32_t lane, uint32_t column) {
      held[lane] = rows.input(row).load(column);
      residual[lane] = epilogue.residual(row).load(column);
    });
    call.clear_to_send();
    if (row >= args.rows) return;

    each_column([&](uint32_t lane, uint32_t) {
      lamport.send_to_all(0, chunk * kLanes + lane, Sanitised(held[lane]));
    });
    each_column([&](uint32_t lane, uint32_t column) {
      Packet terms[Call::kWidth];
      lamport.receive_from_all(0, chunk * kLanes + lane, Sanitised(held[lane]), terms);
      const Widened<T> total = wide_sum<T>(terms, call.world_size());
      held[lane] = epilogue.add(total, column, residual[lane]);
    });

    epilogue.reduce_chunk(
        chunk - row_start, [&](uint32_t lane) { return held[lane]; },
        [&](const auto& partials) {
          if (leads_warp()) publish_partials(call, chunk, partials);
        });
    PerLane<typename Epilogue<T, typename Call::Tensor>::Parameters> parameters;
    each_column([&](uint32_t lane, uint32_t column) {
      parameters[lane] = epilogue.parameters(column);
      rows.new_residual(row).store(column, held[lane]);
    });
    const Statistics statistics = epilogue.reduce_row(
        [&](uint32_t i, auto& partials) { await_partials(call, row_start + i, partials); });
    each_column([&](uint32_t lane, uint32_t column) {
      epilogue.finish(row, column, held[lane], statistics, parameters[lane]);
    });
  }
};

}  // namespace trtar
