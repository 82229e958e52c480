// The fused calls and the exchanges in race_check.cpp: one random call of each, checked.
#pragma once

#include <cmath>
#include <cstring>

#include "algorithms/direct_exchange.h"
#include "algorithms/fused/direct.h"
#include "algorithms/fused/oneshot.h"
#include "algorithms/fused/short.h"
#include "algorithms/fused/twoshot.h"
#include "race_group.h"

template <typename Args, int kRanks, typename... Collectives>
trtar_host_kernel one_of(uint32_t form, bool whole) {
  const trtar_host_kernel kernels[][2] = {
      {[](const void* args) {
         run_collective<Collectives, kAnyRanks>(*static_cast<const Args*>(args));
       },
       [](const void* args) {
         run_collective<Collectives, kRanks>(*static_cast<const Args*>(args));
       }}...};
  return kernels[form][whole];
}

inline uint32_t rounded_up(uint32_t count, uint32_t divisor) {
  return (count + divisor - 1) / divisor;
}

template <uint32_t kRanks>
void norm(const Turn& turn) {
  auto& [rank, group, pool, number, agreed, mine] = turn;
  const uint32_t form = agreed() % 4, hidden = 4 * (1 + agreed() % 96) - (agreed() % 4 == 0);
  const uint32_t rows = agreed() % (form == 0 ? 4 : 15), chunks = rounded_up(hidden, 4 * kLanes);
  // A short call gives each block a row, if that fits, or else spreads the rows.
  const uint32_t tile_rows =
      form == 0 ? agreed() % 2 && chunks <= kThreads : 1 + agreed() % (4 / chunks);
  const uint32_t workers = form > 0    ? 1 + agreed() % kMaxWorkers
                           : tile_rows ? std::max(rows, 1u)
                                       : 1 + rows * chunks / kThreads;
  const bool is_layer = agreed() % 2, is_fp8 = agreed() % 4 == 0, offsets = agreed() % 2;

  float *input = rank.input + (mine() % 4 == 0),
        *normed = mine() % 2 && !is_fp8 ? input : rank.output;
  float* new_residual = mine() % 2 ? rank.residual : rank.new_residual;
  for (uint32_t i = 0; i < rows * hidden; ++i)
    input[i] = turn.term(group.rank, i), rank.residual[i] = i % 7 + 1;
  // It is the shift too.
  std::fill_n(rank.weight, hidden, 2);
  trtar_fused_args args{{}, new_residual, rows, 4 * hidden, chunks, tile_rows, {}};
  trtar_epilogue_args& epilogue = args.epilogue;
  epilogue.kind = is_layer ? TRTAR_EPILOGUE_LAYER_NORM : TRTAR_EPILOGUE_RMS_NORM;
  epilogue.hidden = hidden, epilogue.inverse_hidden = 1.f / hidden;
  epilogue.weight_offset = offsets, epilogue.out_scale = {float(is_fp8), 1, 1};
  epilogue.inverse_last_chunk = 1.f / ((hidden - 1) % (4 * kLanes) + 1);
  epilogue.residual = rank.residual, epilogue.weight = rank.weight;
  epilogue.shift = is_layer ? rank.weight : nullptr;
  args.call.input = input, args.call.output = normed;
  args.call.rounds = form == 0 ? 1 : std::max(rounded_up(rows, workers * tile_rows), 1u);
  args.call.signature = {{rows * hidden, 8 + form}};
  const bool whole = input == rank.input && hidden % 4 == 0;
  const bool registered = agreed() % 2 && whole && rows > 0 && form >= 2;
  for (trtar_addresses& addresses : args.call.addresses) {
    if (registered) addresses = {uintptr_t(input) / 2, uintptr_t(new_residual) / 2};
  }
  turn.run(one_of<trtar_fused_args, kRanks, FusedShort<Float32>, FusedOneShot<Float32>,
                  FusedDirect<Float32, FusedTwoShot<Float32>>,
                  FusedDirect<Float32, FusedStaged<Float32>>>(form, whole && !registered),
           args.call, workers);

  auto renewed = [&](uint32_t i) -> double {
    return kRanks * (kRanks + 1) / 2 * turn.term(0, i) + (i % 7 + 1);
  };
  for (uint32_t start = 0; start < rows * hidden; start += hidden) {
    double center = 0, squares = 0;
    for (uint32_t i = start; is_layer && i < start + hidden; ++i) center += renewed(i) / hidden;
    for (uint32_t i = start; i < start + hidden; ++i) squares += std::pow(renewed(i) - center, 2);
    for (uint32_t i = start; i < start + hidden; ++i) {
      const double wanted =
          (2 + offsets) * (renewed(i) - center) / std::sqrt(squares / hidden) + 2 * is_layer;
      const float got = is_fp8 ? float(reinterpret_cast<__nv_fp8_e4m3*>(normed)[i]) : normed[i];
      const double allowed =
          (is_fp8 ? 0.063 : 1e-6) * (std::abs(wanted) + (is_fp8 ? 0.02 : 2 * is_layer));
      turn.rank.wrong += new_residual[i] != renewed(i) || !(std::abs(got - wanted) <= allowed);
    }
  }
}

template <uint32_t kRanks>
void exchange(const Turn& turn) {
  enum { kGather, kSwap, kScatter };
  auto& [rank, group, pool, number, agreed, mine] = turn;
  const uint32_t pattern = agreed() % 3, staged = agreed() % 2, rows = 1 + agreed() % 3;
  const uint32_t limit = agreed() % 2 ? 2 : kMaxCount / kRanks / rows / 4;
  const uint32_t count = 4 * (1 + agreed() % limit) - (agreed() % 4 == 0);
  const uint32_t workers = 1 + agreed() % kMaxWorkers, packets = rows * rounded_up(count, 4);
  const uint32_t shards_in = pattern == kGather ? 1 : kRanks;
  // Copies also carry the word that marks an empty slot.
  auto bits = [&](uint32_t of_rank, uint32_t i) {
    return pattern != kScatter && i % 5 == 0 ? ~0u - i % 2 : as_bits(turn.term(of_rank, i));
  };

  float* input = rank.input + (mine() % 4 == 0);
  float* output = pattern == kSwap && mine() % 2 ? input : rank.output;
  for (uint32_t i = 0; i < rows * shards_in * count; ++i) input[i] = as_float(bits(group.rank, i));
  trtar_exchange_args args{{}, rows, 4 * count, pattern == kGather};
  args.call.input = input, args.call.output = output;
  args.call.one_pass = !staged && packets <= workers * kThreads;
  args.call.span = staged               ? workers * TRTAR_TILE_GRANULE
                   : args.call.one_pass ? workers * kThreads
                                        : 32 + agreed() % 3 * 32;
  args.call.rounds = rounded_up(packets, args.call.span);
  args.call.signature = {{rows * count, 16 + pattern}};
  const bool whole = input == rank.input && count % 4 == 0;
  const bool registered = agreed() % 2 && whole;
  for (trtar_addresses& addresses : args.call.addresses) {
    if (registered) addresses = {uintptr_t(input) / 2, uintptr_t(output) / 2};
  }
  turn.run(one_of<trtar_exchange_args, kRanks, DirectExchange<Bytes, LamportExchange<Bytes>>,
                  DirectExchange<Bytes, StagedExchange<Bytes>>,
                  DirectExchange<Float32, LamportExchange<Float32>>,
                  DirectExchange<Float32, StagedExchange<Float32>>>(
               2 * (pattern == kScatter) + staged, whole && !registered),
           args.call, workers);

  const uint32_t shards_out = pattern == kScatter ? 1 : kRanks;
  for (uint32_t i = 0; i < rows * shards_out * count; ++i) {
    const uint32_t from =
        (i / count / shards_out * shards_in + group.rank % shards_in) * count + i % count;
    const uint32_t wanted = pattern == kScatter
                                ? as_bits(kRanks * (kRanks + 1) / 2 * turn.term(0, from))
                                : bits(i / count % kRanks, from);
    turn.rank.wrong += std::memcmp(&output[i], &wanted, sizeof wanted) != 0;
  }
}
