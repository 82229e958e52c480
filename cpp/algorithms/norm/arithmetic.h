// The arithmetic of the residual and RMSNorm, which all fused kernels share.
//
// The new residual is rounded once, and the norm is computed from that rounded value. Its squares
// are added in sequence within a packet, in a tree over a chunk, in sequence over every 32nd chunk,
// and in a tree again. That order depends only on the row's length, so a row gets the same bits
// from every kernel and in any batch.
#pragma once

#include <cmath>
#include <type_traits>

#include "algorithms/norm/chunk.h"
#include "protocol/sum.h"
#include "protocol/tensor.h"

namespace trtar {

// `Tensor` views one row.
template <typename T, typename Tensor>
class Norm {
 public:
  using Index = typename Tensor::Index;

  TRTAR_FN explicit Norm(const trtar_norm_args& args) : args(args) {}

  TRTAR_FN bool has_column(uint32_t column) const {
    return column * uint32_t{sizeof(Packet)} < args.row_bytes;
  }

  TRTAR_FN Tensor input(Index row) const { return row_of(args.call.input, row); }
  TRTAR_FN Tensor residual(Index row) const { return row_of(args.residual, row); }
  TRTAR_FN Tensor new_residual(Index row) const { return row_of(args.new_residual, row); }
  TRTAR_FN Tensor normed(Index row) const { return row_of(args.call.output, row); }
  TRTAR_FN Packet weight(uint32_t column) const { return parameter(args.weight).load(column); }
  TRTAR_FN Packet bias(uint32_t column) const {
    return args.bias ? parameter(args.bias).load(column) : Packet{};
  }

  // A missing bias is not added as zero, which would lose the sign of a negative zero.
  TRTAR_FN Packet with_addends(Widened<T> total, const Packet& bias, const Packet& residual) const {
    if (args.bias) total.add(bias);
    total.add(residual);
    return total.rounded();
  }

  static TRTAR_FN float squares(const Packet& packet) {
    const Widened<T> wide(packet);
    float total = 0;
    TRTAR_UNROLL
    for (const float value : wide.values) total = fmaf(value, value, total);
    return total;
  }

  // A row's 1 / sqrt(mean square + eps), given each chunk's sum of squares. The whole warp calls
  // it.
  template <typename SquaresOf>
  TRTAR_FN float scale(SquaresOf squares_of) const {
    const float total = sum_over_lanes([&](uint32_t lane) {
      float partial = 0;
      TRTAR_NO_UNROLL
      for (uint32_t chunk = lane; chunk < args.row_chunks; chunk += kLanes) {
        partial += squares_of(chunk);
      }
      return partial;
    });
    return 1 / sqrtf(fmaf(total, args.inverse_hidden, args.eps));
  }

  static TRTAR_FN Packet scaled(const Packet& packet, float scale, const Packet& weight) {
    Widened<T> wide(packet);
    const Widened<T> weights(weight);
    TRTAR_UNROLL
    for (int i = 0; i < wide.kCount; ++i)
      wide.values[i] = wide.values[i] * scale * weights.values[i];
    return wide.rounded();
  }

  const trtar_norm_args& args;

 private:
  // Every row reads the weight and the bias, so their loads are not streaming ones.
  using Parameter =
      std::conditional_t<std::is_same_v<Tensor, AnyTensor>, Tensor, WholeTensor<false>>;

  TRTAR_FN Tensor row_of(const void* tensor, Index row) const {
    return {static_cast<const char*>(tensor) + uint64_t{row} * args.row_bytes, args.row_bytes};
  }

  TRTAR_FN Parameter parameter(const void* data) const { return {data, args.row_bytes}; }
};

}  // namespace trtar
