// One-shot with the residual and the norm, for one or two rows. A single multiprocessor would spend
// longer on a row's packets than the trip takes. So each warp of many blocks takes one chunk, and
// they share their sums of squares through this rank's state. Slot r holds rank r's packets.
#pragma once

#include "algorithms/norm/arithmetic.h"
#include "protocol/lamport.h"

namespace trtar {

// Each word holds half of the float and 48 bits of the epoch, so it shows by itself that it is
// current. An entry may lie unused for any number of calls, but the epoch has only 47 bits and
// never wraps.
TRTAR_FN Pair squares_with_epoch(uint64_t epoch, float squares) {
  const uint64_t stamp = (epoch + 1) << 16;
  return {stamp | as_bits(squares) >> 16, stamp | (as_bits(squares) & 0xffff)};
}

template <typename Call>
TRTAR_FN float await_squares(Call& call, uint32_t chunk) {
  const uint64_t stamp = (call.epoch + 1) << 16;
  Pair halves;
  const bool arrived = call.wait_for(call.rank(), [&] {
    halves = load_system(&call.state.chunk_squares[chunk]);
    return ((halves.first ^ stamp) | (halves.second ^ stamp)) >> 16 == 0;
  });
  return as_float(arrived ? uint32_t(halves.first << 16 | (halves.second & 0xffff)) : ~0u);
}

template <typename T>
struct SpreadNorm : Collective {
  static constexpr uint32_t kSlotsPerRank = 1;
  static constexpr bool kSharded = false, kHasOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_norm_args& args) {
    const Norm<T, typename Call::Tensor> norm(args);
    const uint32_t chunk = call.worker() * warps() + warp(), row = chunk / args.row_chunks;
    const uint32_t row_start = row * args.row_chunks, first_column = (chunk - row_start) * kLanes;
    auto each_column = [&](auto body) {
      each_lane([&](uint32_t lane) {
        if (row < args.rows && norm.has_column(first_column + lane))
          body(lane, first_column + lane);
      });
    };
    LamportBuffer lamport(call, kSlotsPerRank);
    call.begin();

    PerLane<Packet> held{}, residual, weight;
    each_column([&](uint32_t lane, uint32_t column) {
      held[lane] = norm.input(row).load(column);
      residual[lane] = norm.residual(row).load(column);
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
      held[lane] = norm.with_addends(total, norm.bias(column), residual[lane]);
    });

    const float squares = sum_over_lanes([&](uint32_t lane) { return norm.squares(held[lane]); });
    if (leads_warp()) {
      store_system(&call.state.chunk_squares[chunk], squares_with_epoch(call.epoch, squares));
    }
    each_column([&](uint32_t lane, uint32_t column) {
      weight[lane] = norm.weight(column);
      norm.new_residual(row).store(column, held[lane]);
    });
    const float scale = norm.scale([&](uint32_t i) { return await_squares(call, row_start + i); });
    each_column([&](uint32_t lane, uint32_t column) {
      norm.normed(row).store(column, norm.scaled(held[lane], scale, weight[lane]));
    });
  }
};

}  // namespace trtar
