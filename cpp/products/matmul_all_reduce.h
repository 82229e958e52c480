// A row-parallel product, summed over the ranks, with a bias and a residual.
//
// The block that computes some columns of this rank's term sends them, and polls for the same
// columns of its peers'. It waits for no other block of its own rank, so the sum adds one trip to
// the product, or two in two-shot, and no launch. The slots are those of algorithms/twoshot.h.
#pragma once

#include "products/terms.h"
#include "protocol/lamport.h"
#include "protocol/sample.h"

namespace trtar {

template <typename T>
struct MatMulAllReduce : SampledCollective<T> {
  static constexpr uint32_t kSlotsPerRank = 2;
  static constexpr bool kSharded = false, kIsProduct = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_matmul_args& args) {
    const BlockRows rows(args.product, call.worker());
    Pipeline<T, PlainInput> pipeline(rows, args.product.stages);
    call.begin();
    Sample<T> sample(call, args);
    call.clear_to_send_beside([&] { pipeline.start(); });
    sample.send(call);
    pipeline.finish();
    call.reread_epoch();
    const Terms<T, typename Call::Tensor> terms(args, rows);
    const uint32_t first_offset = call.worker() * args.block_offsets;
    args.two_shot ? sum_in_two_shots(call, terms, first_offset)
                  : sum_in_one_shot(call, terms, first_offset);
  }

 private:
  template <typename Call, typename Terms>
  static TRTAR_FN void sum_in_one_shot(Call& call, const Terms& terms, uint32_t first_offset) {
    LamportBuffer lamport(call, kSlotsPerRank);
    each_below(terms.count(), [&](uint32_t item) {
      lamport.send_to_all(0, first_offset + item, Sanitised(terms.own(item)));
    });
    each_below(terms.count(), [&](uint32_t item) {
      const Addends addends = terms.addends(item);
      Packet row[Call::kWidth];
      lamport.receive_from_all(0, first_offset + item, Sanitised(terms.own(item)), row, [&] {
        terms.store(item, terms.total(wide_sum<T>(row, call.world_size()), addends));
      });
    });
  }

  // Rank r sums the r-th shard of the block's packets. The last shards may reach past those, and
  // then repeat the last packet, which is not stored again.
  template <typename Call, typename Terms>
  static TRTAR_FN void sum_in_two_shots(Call& call, const Terms& terms, uint32_t first_offset) {
    LamportBuffer lamport(call, kSlotsPerRank);
    const uint32_t ranks = call.world_size(), count = terms.count();
    const uint32_t shard = (count + ranks - 1) / ranks;
    auto item_of = [&](uint32_t rank, uint32_t at) {
      return smaller(rank * shard + at, count - 1);
    };
    auto store = [&](uint32_t rank, uint32_t at, const Packet& total) {
      if (rank * shard + at < count) terms.store(rank * shard + at, total);
    };

    each_below((ranks - 1) * shard, [&](uint32_t i) {
      const uint32_t distance = 1 + i / shard, at = i % shard;
      const Sanitised own(terms.own(item_of(call.rank_at(distance), at)));
      lamport.send(distance, 0, first_offset + at, own);
    });
    each_below(shard, [&](uint32_t at) {
      const uint32_t item = item_of(call.rank(), at);
      const Addends addends = terms.addends(item, call.rank() * shard + at < count);
      Packet row[Call::kWidth];
      lamport.receive_from_all(0, first_offset + at, Sanitised(terms.own(item)), row, [&] {
        const Sanitised total(terms.total(wide_sum<T>(row, ranks), addends));
        lamport.share(ranks, first_offset + at, total);
        store(call.rank(), at, total.packet);
      });
    });
    each_below(shard, [&](uint32_t at) {
      lamport.gather(ranks, first_offset + at, [&](uint32_t distance, const Packet& total) {
        store(call.rank_at(distance), at, total);
      });
    });
  }
};

}  // namespace trtar
