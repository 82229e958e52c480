// A block's part of a row-parallel product, packet by packet, and the product with no peers.
#pragma once

#include "products/pipeline.h"

namespace trtar {

struct Addends {
  Packet bias, residual;
};

// An item is a packet of the block's output. They count along each token's row, and then the
// tokens.
template <typename T, typename Tensor>
class Terms {
 public:
  TRTAR_FN Terms(const trtar_matmul_args& args, const BlockRows& rows)
      : args_(args), first_column_(rows.first / 8) {}

  TRTAR_FN uint32_t count() const { return args_.product.tokens * columns(); }

  // This rank's term, rounded.
  TRTAR_FN Packet own(uint32_t item) const {
    Widened<T> term(Packet{});
    const uint32_t slices = slices_of(args_.product), row = (item & (columns() - 1)) * 8;
    PartialSums::over_slices(slices, term.values, [&](uint32_t slice, float* to) {
      PartialSums::get().load<8>(slices, slice, token(item), row, to);
    });
    return term.rounded();
  }

  // Loading them before the wait for the peers hides their latency.
  TRTAR_FN Addends addends(uint32_t item, bool wanted = true) const {
    return {row(args_.bias, 0).load_if(args_.bias, column(item)),
            row(args_.residual, token(item)).load_if(wanted && args_.residual, column(item))};
  }

  TRTAR_FN Packet total(Widened<T> sum, const Addends& addends) const {
    if (args_.bias) sum.add(addends.bias);
    if (args_.residual) sum.add(addends.residual);
    return sum.rounded();
  }

  TRTAR_FN void store(uint32_t item, const Packet& total) const {
    row(args_.call.output, token(item)).store(column(item), total);
  }

 private:
  static constexpr uint32_t kTilePackets = kTileRows / 8;

  TRTAR_FN uint32_t columns() const { return kTilePackets << args_.product.log_tiles; }
  TRTAR_FN uint32_t token(uint32_t item) const {
    return item / kTilePackets >> args_.product.log_tiles;
  }
  TRTAR_FN uint32_t column(uint32_t item) const { return first_column_ + (item & (columns() - 1)); }

  TRTAR_FN Tensor row(const void* tensor, uint32_t token) const {
    const uint32_t bytes = 2 * args_.product.width;
    return {static_cast<const char*>(tensor) + uint64_t{token} * bytes, bytes};
  }

  const trtar_matmul_args& args_;
  const uint32_t first_column_;
};

// For a group of one, and for a product whose sum is a call of its own.
template <typename T>
TRTAR_FN void matmul_locally(const trtar_matmul_args& args) {
  const BlockRows rows(args.product, block());
  Pipeline<T, PlainInput> pipeline(rows, args.product.stages);
  pdl_wait();
  pipeline.start();
  pipeline.finish();
  auto store = [](const auto& terms) {
    each_below(terms.count(), [&](uint32_t item) {
      const Addends addends = terms.addends(item);
      terms.store(item, terms.total(Widened<T>(terms.own(item)), addends));
    });
  };
  args.has_whole_output ? store(Terms<T, WholeTensor<false>>(args, rows))
                        : store(Terms<T, AnyTensor>(args, rows));
}

}  // namespace trtar
