// The products in race_check.cpp: one random call of each, checked.
#pragma once

#include "products/matmul_all_reduce.h"
#include "products/norm_matmul.h"
#include "race_others.h"

// A product of small integers, which are exact in float16. The weight takes each row's sum.
struct RandomProduct {
  RandomProduct(std::mt19937& agreed, std::mt19937& mine, uint32_t most_tokens,
                uint32_t parameter_rows)
      : tokens(1 + agreed() % (agreed() % 4 ? 9 : most_tokens)),
        width(8 * (1 + agreed() % 9) - (agreed() % 4 == 0)),
        depth(8 * (1 + mine() % 40) - (mine() % 4 == 0)),
        input(tokens * depth, 0.f),
        weight(width * depth, 1.f),
        output(tokens * width, 1.f) {
    const uint32_t log_tiles = agreed() % 2, is_whole = depth % 8 == 0;
    workers = rounded_up(width, kTileRows << log_tiles);
    args = {input.data(),
            weight.data(),
            nullptr,
            tokens,
            depth,
            width,
            0,
            log_tiles,
            is_whole,
            2 * depth,
            128u >> log_tiles,
            (16 * depth) << log_tiles,
            {}};
    uint32_t groups = is_whole ? 1 : most_tokens / 8;
    while (8 * groups < tokens) groups *= 2;
    const uint32_t bytes = ((kTileRows << log_tiles) + 8 * groups + parameter_rows) * args.pitch;
    args.stages = {std::min<uint32_t>(2 + mine() % 3, kProductSharedBytes / bytes), bytes, groups};
  }

  const uint32_t tokens, width, depth;
  std::vector<__half> input, weight, output;
  uint32_t workers;
  trtar_product args;
};

template <uint32_t kRanks>
void matmul_all_reduce(const Turn& turn) {
  RandomProduct product(turn.agreed, turn.mine, kMostTokens, 0);
  // One element of each row is not zero, so ranks of any depth have the same term.
  for (uint32_t token = 0; token < product.tokens; ++token)
    product.input[token * product.depth + turn.mine() % product.depth] =
        float(turn.group.rank + token);
  const uint32_t offsets =
      rounded_up(product.tokens * 4 << product.args.log_tiles, kLanes) * kLanes;
  if (offsets * product.workers > kMaxSpan * TRTAR_MAX_RANKS / kRanks) return;
  // The output is the residual too.
  trtar_matmul_args args{
      product.args, nullptr, product.output.data(), offsets, uint32_t(turn.agreed() % 2), 0, {}};
  args.call.output = product.output.data();
  args.call.signature = {{product.tokens * product.width, 32}};
  args.call.mark = mark_of(turn.number), args.call.group = turn.group;
  auto kernel =
      one_of<trtar_matmul_args, kRanks, MatMulAllReduce<Float16>>(0, product.width % 8 == 0);
  turn.rank.wrong += !trtar_host_pool_run(turn.pool, kernel, &args, product.workers + 1, kThreads);
  for (uint32_t i = 0; i < product.output.size(); ++i)
    turn.rank.wrong +=
        float(product.output[i]) != kRanks * (kRanks - 1) / 2 + kRanks * (i / product.width) + 1;
}

// The first token overflows the input's type when it is weighted, and so takes a second pass.
inline void norm_and_product(const Turn& turn) {
  RandomProduct product(turn.mine, turn.mine, kMostNormedTokens, 4);
  for (uint32_t i = 0; i < product.input.size(); ++i)
    product.input[i] = i < product.depth ? 40000.f : 3.f;
  const std::vector<__half> twos(product.depth, 2.f);
  trtar_norm_matmul_args args{};
  args.product = product.args, args.normed_stages = product.args.stages;
  args.inverse_depth = 1.f / product.depth, args.weight_offset = turn.mine() % 2 * 2;
  args.norm_weight = twos.data(), args.output = product.output.data();
  auto kernel = [](const void* args) {
    norm_matmul<Float16>(*static_cast<const trtar_norm_matmul_args*>(args));
  };
  turn.rank.wrong += !trtar_host_pool_run(turn.pool, kernel, &args, product.workers, kThreads);
  for (float found : product.output)
    turn.rank.wrong += found != (2 + args.weight_offset) * product.depth;
}
