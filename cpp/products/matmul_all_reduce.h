// A row-parallel product, summed over the ranks, with a bias and a residual.
//
// The block that computes some columns of this rank's term sends them, and polls for the same
// columns of its peers'. It waits for no other block of its own rank, so the sum adds one trip to
// the product, or two in two-shot, and no launch. Slot r holds rank r's terms, and slot N + r its
// sums.
#pragma once

#include "products/tile.h"
#include "protocol/lamport.h"
#include "protocol/sample.h"

namespace trtar {

template <typename T>
struct MatMulAllReduce : SampledCollective<T> {
  static constexpr uint32_t kSlotsPerRank = 2;
  static constexpr bool kSharded = false, kIsAlwaysOnePass = true;

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_matmul_args& args) {
    PartialSums& partial = block_shared<PartialSums>();
    const WarpTile<T> tile(args.product, call.worker());
    tile.prefetch();
    call.begin();
    // It is taken before the barrier below, behind which any warp may overwrite the residual.
    Sample<T> sample(call, args);
    tile.multiply(PlainInput{}, partial);
    // Its barrier also comes between the stores of the partial sums and their loads.
    call.clear_to_send();
    sample.send(call);
    sum_over_ranks(call, args, partial);
  }

 private:
  static constexpr uint32_t kLogTilePackets = 2, kTilePackets = 1 << kLogTilePackets;
  static_assert(kTilePackets * 8 == kTileRows);

  template <typename Call>
  static TRTAR_FN void sum_over_ranks(Call& call, const trtar_matmul_args& args,
                                      const PartialSums& partial) {
    const trtar_product& product = args.product;
    const uint32_t log_columns = product.log_tiles + kLogTilePackets, ranks = call.world_size();
    const uint32_t first_tile = first_tile_of(product, call.worker());
    const uint32_t first_offset = call.worker() * args.block_offsets;
    LamportBuffer lamport(call, kSlotsPerRank);

    struct Item {
      uint32_t token, column, offset, owner;
    };
    // In two-shot, each chunk of 32 packets is summed by one rank. Each block starts at another
    // rank, so that blocks of few chunks load the links evenly.
    auto each_packet = [&](auto body) {
      TRTAR_NO_UNROLL
      for (uint32_t i = thread(); i < product.tokens << log_columns; i += threads()) {
        const uint32_t column = first_tile * kTilePackets + i % (1 << log_columns);
        const uint32_t owner = args.two_shot ? (i / kLanes + call.worker()) % ranks : call.rank();
        if (column * 8 < product.width)
          body(Item{i >> log_columns, column, first_offset + i, owner});
      }
    };
    auto own_term = [&](Item item) {
      Widened<T> term(Packet{});
      partial.add_up(product, item.column / kTilePackets - first_tile, item.token,
                     item.column % kTilePackets * 8, term.values);
      return Sanitised(term.rounded());
    };
    auto store = [&](Item item, const Packet& total) {
      row_of(product, args.call.output, item.token).store(item.column, total);
    };

    each_packet([&](Item item) {
      if (!args.two_shot) return lamport.send_to_all(0, item.offset, own_term(item));
      if (item.owner != call.rank())
        lamport.send(call.distance_to(item.owner), 0, item.offset, own_term(item));
    });
    each_packet([&](Item item) {
      if (item.owner != call.rank()) return;
      const Packet bias = row_of(product, args.bias, 0).load_if(args.bias, item.column);
      const Packet residual =
          row_of(product, args.residual, item.token).load_if(args.residual, item.column);
      Packet terms[Call::kWidth];
      lamport.receive_from_all(0, item.offset, own_term(item), terms);
      Widened<T> total = wide_sum<T>(terms, ranks);
      if (args.bias) total.add(bias);
      if (args.residual) total.add(residual);
      const Sanitised rounded(total.rounded());
      if (args.two_shot) lamport.send_to_all(ranks, item.offset, rounded);
      store(item, rounded.packet);
    });
    if (!args.two_shot) return;
    each_packet([&](Item item) {
      if (item.owner != call.rank())
        store(item, lamport.receive(item.owner, ranks + item.owner, item.offset));
    });
  }
};

}  // namespace trtar
