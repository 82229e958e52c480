// All that a fused algorithm knows of what follows its sum. docs/extending.md walks through adding
// an epilogue.
//
// An algorithm takes each row through four steps:
//
//   1. `add` turns a packet of the sum into a packet of the new residual, rounded once. One rank
//      may do that for all.
//   2. `reduce_chunk` turns a chunk of those into a few floats, the partials.
//   3. `reduce_row` turns all of a row's partials into its statistics.
//   4. `finish` writes a packet's part of the output.
//
// The algorithm carries the partials from step 2 to step 3, and never looks inside them. Every
// thread of a call takes the same branch for the kind of epilogue, so all kinds share one kernel.
#pragma once

#include <type_traits>

#include "epilogues/fp8.h"
#include "epilogues/layer_norm.h"
#include "epilogues/rms_norm.h"
#include "protocol/rows.h"

namespace trtar {

template <typename T, typename Tensor>
class Epilogue {
 public:
  using Index = typename Tensor::Index;

  // What `finish` needs of a column. An algorithm loads it before a wait, which hides its latency.
  struct Parameters {
    Packet weight, shift;
  };

  TRTAR_FN explicit Epilogue(const trtar_fused_args& args) : rows_{args}, own_(args.epilogue) {}

  TRTAR_FN Tensor residual(Index row) const { return rows_.of(own_.residual, row); }

  TRTAR_FN Parameters parameters(uint32_t column) const {
    return {packet_of(own_.weight, column), own_.shift ? packet_of(own_.shift, column) : Packet{}};
  }

  // A missing bias is not added as zero, which would lose the sign of a negative zero.
  TRTAR_FN Packet add(Widened<T> total, uint32_t column, const Packet& residual) const {
    if (own_.bias) total.add(packet_of(own_.bias, column));
    total.add(residual);
    return total.rounded();
  }

  // The whole warp calls it. `packet_of(lane)` gives zeros past the row's end, and every lane calls
  // `put(partials)` with the same array.
  template <typename PacketOf, typename Put>
  TRTAR_FN void reduce_chunk(uint32_t chunk, PacketOf packet_of, Put put) const {
    with_kind([&](auto kind) { kind.reduce_chunk(chunk, packet_of, put); });
  }

  // The whole warp calls it. `get(chunk, partials)` fills an array as long as the one that was put.
  template <typename Get>
  TRTAR_FN Statistics reduce_row(Get get) const {
    Statistics statistics;
    with_kind([&](auto kind) { statistics = kind.reduce_row(get); });
    return statistics;
  }

  // Does nothing past the row's end.
  TRTAR_FN void finish(Index row, uint32_t column, const Packet& new_residual,
                       const Statistics& statistics, const Parameters& loaded) const {
    Widened<T> wide(new_residual);
    // Four elements at a time, which takes fewer registers.
    TRTAR_UNROLL
    for (uint32_t part = 0; part < T::kPerWord; ++part) {
      float* values = wide.values + 4 * part;
      const Floats weight = floats_of(own_.weight, loaded.weight, column, part);
      TRTAR_UNROLL
      for (int i = 0; i < 4; ++i)
        values[i] = statistics.normalised(values[i]) * (weight.values[i] + own_.weight_offset);
      if (!own_.shift) continue;
      const Floats shift = floats_of(own_.shift, loaded.shift, column, part);
      TRTAR_UNROLL
      for (int i = 0; i < 4; ++i) values[i] += shift.values[i];
    }
    store(row, column, wide);
  }

 private:
  static constexpr int kCount = Widened<T>::kCount;
  static constexpr bool kWhole = !std::is_same_v<Tensor, AnyTensor>;
  using Floats = Widened<Float32>;
  // Every row reads the parameters, so their loads are not streaming ones.
  using Parameter = std::conditional_t<kWhole, WholeTensor<false>, AnyTensor>;

  template <typename Body>
  TRTAR_FN void with_kind(Body body) const {
    if (own_.kind == TRTAR_EPILOGUE_LAYER_NORM) return body(LayerNorm<T, kWhole>{rows_.args});
    body(RmsNorm<T>{rows_.args});
  }

  TRTAR_FN Packet packet_of(const void* parameter, uint32_t column) const {
    return Parameter(parameter, rows_.args.row_bytes).load(column);
  }

  // Four of a parameter's elements in a column. A float32 one beside 16-bit tensors takes two
  // packets. There are no registers to hold those through a wait, so they are loaded only here.
  TRTAR_FN Floats floats_of(const void* parameter, const Packet& loaded, uint32_t column,
                            uint32_t part) const {
    if (T::kPerWord > 1 && own_.wide_parameters)
      return Floats(Parameter(parameter, 2 * rows_.args.row_bytes).load(2 * column + part));
    const Widened<T> wide(loaded);
    Floats floats(Packet{});
    TRTAR_UNROLL
    for (int i = 0; i < 4; ++i) floats.values[i] = wide.values[4 * part + i];
    return floats;
  }

  TRTAR_FN void store(Index row, uint32_t column, const Widened<T>& wide) const {
    void* output = rows_.args.call.output;
    if (own_.out_scale.value == 0) return rows_.of(output, row).store(column, wide.rounded());
    if (!rows_.has_column(column)) return;
    const uint32_t first = column * kCount;
    store_fp8<kWhole>(static_cast<uint8_t*>(output) + (uint64_t{row} * own_.hidden + first),
                      wide.values, smaller(own_.hidden - first, kCount), own_.out_scale);
  }

  const Rows<Tensor> rows_;
  const trtar_epilogue_args& own_;
};

}  // namespace trtar
