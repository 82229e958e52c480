// The codecs in race_check.cpp: one random sum or all-gather of bfloat16, checked.
#pragma once

#include <cmath>
#include <cstring>

#include "algorithms/exchange.h"
#include "algorithms/pairwise_coded.h"
#include "codecs/int8.h"
#include "codecs/lossless.h"
#include "race_others.h"

template <uint32_t kRanks>
void compressed(const Turn& turn) {
  enum { kLossless, kInt8, kPairwiseLossless, kPairwiseInt8, kGather };
  auto& [rank, group, pool, number, agreed, mine] = turn;
  const uint32_t form = agreed() % 5, shards_out = form == kGather ? kRanks : 1;
  const uint32_t count = 1 + agreed() % (2 * kMaxCount / shards_out);
  // A codec needs a quarter more staging, and the pairwise form twice that. A place has room for
  // three plain tiles.
  const bool is_pairwise = form == kPairwiseLossless || form == kPairwiseInt8;
  const uint32_t workers = is_pairwise ? 1 : 1 + agreed() % 2;
  // A group's elements are zero or of one magnitude, so int8 rounds none. Some groups have an
  // infinity too, and so go uncompressed under both codecs.
  auto bits = [&](uint32_t factor, uint32_t i) -> uint16_t {
    const uint32_t at = i + turn.number;
    return as_bits(at % 101 == 0 ? INFINITY : factor * (at % 3 - 1.f)) >> 16;
  };

  // The arrays are of float, which other calls store, so these are accessed as bytes.
  char* input = reinterpret_cast<char*>(rank.input) + 2 * (mine() % 4 == 0);
  char* output = form != kGather && mine() % 2 ? input : reinterpret_cast<char*>(rank.output);
  for (uint32_t i = 0; i < count; ++i) {
    const uint16_t term = bits(group.rank + 1, i);
    std::memcpy(input + 2 * i, &term, 2);
  }
  trtar_exchange_args args{{}, 1, 2 * count, true};
  args.call.input = input, args.call.output = output, args.call.bytes = 2 * count;
  args.call.span = workers * TRTAR_TILE_GRANULE;
  args.call.rounds = rounded_up(count * shards_out, 8 * kRanks * args.call.span);
  args.call.signature = {{count, 32 + form}};
  using T = BFloat16;
  turn.run(
      form == kGather
          ? one_of<trtar_exchange_args, kAnyRanks, StagedExchange<Bytes, Lossless<Bytes>>>(0, 0)
          : one_of<trtar_call_args, kAnyRanks, Staged<T, Lossless<T>>, Staged<T, Int8<T>>,
                   Staged<T, Lossless<T>, PairwiseStager>, Staged<T, Int8<T>, PairwiseStager>>(form,
                                                                                               0),
      args.call, workers);

  for (uint32_t i = 0; i < count * shards_out; ++i) {
    const uint16_t wanted =
        bits(form == kGather ? i / count + 1 : kRanks * (kRanks + 1) / 2, i % count);
    rank.wrong += std::memcmp(output + 2 * i, &wanted, 2) != 0;
  }
}
