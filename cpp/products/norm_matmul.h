// A norm, and the column-parallel product behind it, with a bias and an activation. It talks to no
// peer. A block's product reads whole rows of the input anyway, so each block norms them for
// itself.
#pragma once

#include "products/activation.h"
#include "products/norms.h"

namespace trtar {

// Stores the block's results for each token that `finds_scale` accepts. A thread
// takes four columns, whose instructions hide each other's latency.
template <typename T, typename FindsScale>
TRTAR_FN void store_activated(const trtar_norm_matmul_args& args, const BlockRows& rows,
                              FindsScale finds_scale) {
  const trtar_product& product = args.product;
  const uint32_t log_parts = product.log_tiles + (product.gate ? 2 : 3),
                 slices = slices_of(product);
  each_below(product.tokens << log_parts, [&](uint32_t part) {
    const uint32_t token = part >> log_parts, row = (part - (token << log_parts)) * 4;
    const uint32_t column = rows.first + row, gate_row = product.gate ? row + rows.count / 2 : row;
    float sums[10], scale, own[4], gate[4];
    PartialSums::over_slices(slices, sums, [&](uint32_t slice, float* to) {
      PartialSums::get().load<4>(slices, slice, token, row, to);
      PartialSums::get().load<4>(slices, slice, token, gate_row, to + 4);
      PartialSums::get().load_moments(slice, token, to + 8);
    });
    const bool is_wanted = finds_scale(token, row, sums[8], sums[9], scale);
    unrolled<4>([&](uint32_t i) { own[i] = sums[i] * scale, gate[i] = sums[4 + i] * scale; });
    auto add = [&](const void* bias, float (&to)[4]) {
      if (!bias) return;
      unrolled<4>([&](uint32_t i) {
        to[i] +=
            widen<T>(static_cast<const uint16_t*>(bias)[smaller(column + i, product.width - 1)]);
      });
    };
    add(args.bias, own), add(args.gate_bias, gate);
    activate(args.activation, own, gate, product.gate);
    uint16_t* to = static_cast<uint16_t*>(args.output) + uint64_t{token} * product.width + column;
    const uint32_t words[] = {T::narrow(own), T::narrow(own + 2)};
    unrolled<4>([&](uint32_t i) {
      if (is_wanted & (column + i < product.width)) to[i] = words[i / 2] >> i % 2 * 16;
    });
  });
}

template <typename T>
TRTAR_FN void norm_matmul(const trtar_norm_matmul_args& args) {
  const BlockRows rows(args.product, block());
  auto& are_done = NormedInput<T>::tokens().are_done;
  const bool is_weighted = WeightedInput<T>::suits(args);
  if (__builtin_expect(is_weighted, 1)) {
    const WeightedInput<T> weighted{args};
    Pipeline<T, WeightedInput<T>> pipeline(rows, args.product.stages, weighted);
    pdl_wait();
    pipeline.start();
    pipeline.finish();
    bool all_done = true;
    store_activated<T>(
        args, rows, [&](uint32_t token, uint32_t row, float squares, float cross, float& scale) {
          scale = approximate_inverse_root(fmaf(squares, args.inverse_depth, args.eps));
          const bool is_done = weighted.is_accurate(squares, cross);
          all_done &= is_done;
          if (row == 0) are_done[token] = is_done;
          return is_done;
        });
    if (__builtin_expect(block_all(all_done), 1)) return;
  }
  // Tokens that are done keep their bits, whatever else their batch holds.
  const NormedInput<T> normed{args};
  Pipeline<T, NormedInput<T>> pipeline(rows, args.normed_stages, normed);
  pdl_wait();
  normed.find_statistics();
  pipeline.start();
  pipeline.finish();
  store_activated<T>(args, rows, [&](uint32_t token, uint32_t, float, float, float& scale) {
    scale = 1;
    return !(is_weighted && are_done[token]);
  });
}

}  // namespace trtar
