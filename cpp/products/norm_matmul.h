// A norm, and the column-parallel product behind it, with a bias and an activation. It talks to no
// peer. A block's product reads whole rows of the input anyway, so each block norms them for
// itself.
//
// The input is normed in float32 and rounded once, as by a norm of its own, before it is
// multiplied. Scaling the product's result instead would spare a pass, but in float16 the input
// times the norm's weight overflows on real activations. The weight streams into L2 during that
// pass.
#pragma once

#include "epilogues/layer_norm.h"
#include "epilogues/rms_norm.h"
#include "products/tile.h"

namespace trtar {

struct NormShared {
  PartialSums partial;
  float sums[kProductWarps][kMostTokens], squares[kProductWarps][kMostTokens];
  struct alignas(16) {
    Statistics statistics;
  } of_token[kMostTokens];
  bool is_off_center[kMostTokens];
};

// Finds the statistics of the tokens. All threads of the block call it.
template <typename T>
class RowStatistics {
 public:
  TRTAR_FN explicit RowStatistics(const trtar_norm_matmul_args& args)
      : args_(args), shared_(block_shared<NormShared>()) {}

  TRTAR_FN void find() const {
    TRTAR_NO_UNROLL
    for (uint32_t first = 0; first < args_.product.tokens; first += kMmaTokens)
      args_.product.is_whole ? add_up<true, 16>(first) : add_up<false, 1>(first);
    block_sync();
    bool are_centered = true;
    for (uint32_t token = thread(); token < args_.product.tokens; token += threads()) {
      Moments moments{0, 0, 0};
      unrolled<kProductWarps>([&](uint32_t part) {
        moments.sum += shared_.sums[part][token], moments.squares += shared_.squares[part][token];
      });
      const bool is_layer = args_.kind == TRTAR_EPILOGUE_LAYER_NORM;
      shared_.of_token[token].statistics =
          is_layer ? layer_norm_statistics(moments, args_.inverse_depth, args_.eps)
                   : rms_norm_statistics(moments.squares, args_.inverse_depth, args_.eps);
      // A row of zeros is not centered either, but needs no second pass.
      shared_.is_off_center[token] =
          is_layer && moments.squares != 0 && !moments.is_centered(args_.inverse_depth);
      are_centered &= !shared_.is_off_center[token];
    }
    if (!block_all(are_centered)) measure_from_the_means();
  }

 private:
  TRTAR_FN const char* row(uint32_t token) const {
    const uint64_t bytes = 2 * uint64_t{args_.product.depth};
    return static_cast<const char*>(args_.product.input) + token * bytes;
  }

  // The tensor cores do it: with the tokens as the upper rows too, the diagonal holds their
  // squares, and lower rows of ones give their sums.
  template <bool kWhole, uint32_t kBatch>
  TRTAR_FN void add_up(uint32_t first_token) const {
    constexpr uint32_t kOnes = std::is_same_v<T, BFloat16> ? 0x3f803f80 : 0x3c003c00;
    constexpr uint32_t kStride = kProductWarps * kStepPackets;
    const uint32_t depth = args_.product.depth, columns = (depth + 7) / 8;
    PerLane<Packet> ones;
    each_lane([&](uint32_t lane) { ones[lane] = {{kOnes, kOnes, kOnes, kOnes}}; });
    Accumulator sums{};
    TRTAR_NO_UNROLL
    for (uint32_t first = warp() * kStepPackets; first < columns; first += kBatch * kStride) {
      PerLane<Packet> packets[kBatch] = {};
      each_lane([&](uint32_t lane) {
        const uint32_t token = first_token + mma_row(lane);
        unrolled<kBatch>([&](uint32_t i) {
          const uint32_t column = first + i * kStride + mma_packet(lane);
          const bool wanted = (token < args_.product.tokens) & (column < columns);
          load_packet_if<kWhole, false>(wanted, row(token), column, depth, packets[i][lane]);
        });
      });
      unrolled<kBatch>([&](uint32_t i) { multiply_add<T>(sums, packets[i], ones, packets[i]); });
    }
    each_sum(sums, [&](uint32_t row, uint32_t token, float sum) {
      if (row == token) shared_.squares[warp()][first_token + token] = sum;
      if (row == token + 8) shared_.sums[warp()][first_token + token] = sum;
    });
  }

  // For LayerNorm of a row whose mean is far from zero, which is rare.
  TRTAR_FN void measure_from_the_means() const {
    const uint32_t depth = args_.product.depth;
    TRTAR_NO_UNROLL
    for (uint32_t token = warp(); token < args_.product.tokens; token += kProductWarps) {
      if (!shared_.is_off_center[token]) continue;
      const Moments moments =
          centered_moments(args_.inverse_depth, [&](uint32_t lane, float center) {
            Moments own{center, 0, 0};
            TRTAR_NO_UNROLL
            for (uint32_t at = lane; at < depth; at += kLanes) {
              const float deviation =
                  widen<T>(reinterpret_cast<const uint16_t*>(row(token))[at]) - center;
              own.sum += deviation, own.squares = fmaf(deviation, deviation, own.squares);
            }
            return own;
          });
      if (leads_warp()) {
        shared_.of_token[token].statistics =
            layer_norm_statistics(moments, args_.inverse_depth, args_.eps);
      }
    }
    block_sync();
  }

  const trtar_norm_matmul_args& args_;
  NormShared& shared_;
};

// Norms a step of the input. The eight lanes that hold one packet of the depth need the same
// parameters, so each loads one of them, and gets the rest from the others.
template <typename T>
struct NormedInput {
  static constexpr uint32_t kStepsAhead[] = {3, 2, 1};
  // Their bits as loaded. Converting them would wait for the load.
  struct Parameters {
    PerLane<uint32_t> weight, shift;
  };

  TRTAR_FN void load(uint32_t first_column, Parameters& loaded) const {
    each_lane([&](uint32_t lane) {
      const uint32_t at = (first_column + mma_packet(lane)) * 8 + mma_row(lane);
      auto load = [&](const void* row) {
        return load_element_if((at < args.product.depth) & (row != nullptr), row, at,
                               args.wide_parameters);
      };
      loaded.weight[lane] = load(args.norm_weight), loaded.shift[lane] = load(args.shift);
    });
  }

  template <uint32_t kGroups>
  TRTAR_FN void prepare(uint32_t first_token, Parameters& loaded,
                        PerLane<Packet> (&inputs)[kGroups]) const {
    PerLane<float> weight, shift;
    each_lane([&](uint32_t lane) {
      auto value = [&](uint32_t bits) {
        return args.wide_parameters ? as_float(bits) : widen<T>(bits);
      };
      weight[lane] = value(loaded.weight[lane]) + args.weight_offset;
      shift[lane] = value(loaded.shift[lane]);
    });
    each_lane([&](uint32_t lane) {
      float weights[8], shifts[8] = {};
      unrolled<8>(
          [&](uint32_t i) { weights[i] = from_lane(weight, i * kStepPackets + mma_packet(lane)); });
      if (args.shift)
        unrolled<8>(
            [&](uint32_t i) { shifts[i] = from_lane(shift, i * kStepPackets + mma_packet(lane)); });
      unrolled<kGroups>([&](uint32_t group) {
        const uint32_t token = first_token + group * kMmaTokens + mma_row(lane);
        const Statistics statistics = block_shared<NormShared>().of_token[token].statistics;
        Widened<T> x(inputs[group][lane]);
        unrolled<8>([&](uint32_t i) {
          x.values[i] = fmaf(statistics.normalised(x.values[i]), weights[i], shifts[i]);
        });
        inputs[group][lane] = x.rounded();
      });
    });
  }

  const trtar_norm_matmul_args& args;
};

TRTAR_FN float activated(uint32_t activation, float x) {
  switch (activation) {
    case TRTAR_ACTIVATION_SILU:
      return x / (1 + expf(-x));
    case TRTAR_ACTIVATION_GELU:
      return 0.5f * x * erfcf(-0.70710678f * x);
    case TRTAR_ACTIVATION_GELU_TANH:
      return x / (1 + expf(-1.59576912f * fmaf(0.044715f * x, x * x, x)));
    default:
      return x;
  }
}

template <typename T>
TRTAR_FN void norm_matmul(const trtar_norm_matmul_args& args) {
  const trtar_product& product = args.product;
  PartialSums& partial = block_shared<NormShared>().partial;
  const WarpTile<T> tile(product, block());
  tile.prefetch();
  pdl_wait();
  pdl_trigger();
  RowStatistics<T>(args).find();
  tile.multiply(NormedInput<T>{args}, partial);
  block_sync();

  // A thread takes one element, since the activation is most of what is left to do.
  const uint32_t log_rows = product.gate ? 4 : 5, log_columns = product.log_tiles + log_rows;
  TRTAR_NO_UNROLL
  for (uint32_t i = thread(); i < product.tokens << log_columns; i += threads()) {
    const uint32_t token = i >> log_columns, within = i % (1 << log_columns);
    const uint32_t column = (first_tile_of(product, block()) << log_rows) + within;
    if (column >= product.width) continue;
    auto sum = [&](uint32_t first_row, const void* bias) {
      const uint32_t added = load_element_if(bias != nullptr, bias, column, false);
      float total[1];
      partial.add_up(product, within >> log_rows, token, first_row + within % (1 << log_rows),
                     total);
      return total[0] + widen<T>(added);
    };
    const float own = sum(0, args.bias);
    const float gate = product.gate ? sum(kMmaRows, args.gate_bias) : own;
    const float result[] = {activated(args.activation, gate) * (product.gate ? own : 1), 0};
    static_cast<uint16_t*>(args.output)[uint64_t{token} * product.width + column] =
        T::narrow(result);
  }
}

}  // namespace trtar
