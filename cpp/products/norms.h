// The two ways in which a product norms its input on the way to the tensor cores.
#pragma once

#include "epilogues/layer_norm.h"
#include "epilogues/rms_norm.h"
#include "products/pipeline.h"

namespace trtar {

constexpr uint32_t kMostNormedTokens = TRTAR_NORMED_TOKENS;

// Two dot products of each of eight tokens, which the tensor cores give on their diagonal.
class DotProducts {
 public:
  template <typename T>
  TRTAR_FN void add(PerLane<Packet>& tokens, PerLane<Packet>& first, PerLane<Packet>& second) {
    multiply_add<T>(sums_, first, second, tokens);
  }

  TRTAR_FN void publish(uint32_t first_token) {
    each_sum(sums_, [&](uint32_t row, uint32_t token, float sum) {
      if (row % 8 == token) PartialSums::get().moments[warp()][first_token + token][row / 8] = sum;
    });
  }

 private:
  Accumulator sums_;
};

// x (weight + offset) for both elements of a word. With an offset of 0 or 1, that is rounded once.
template <typename T>
TRTAR_FN uint32_t weighted(uint32_t x, uint32_t weight, float offset) {
  const float offsets[] = {offset, offset};
  if constexpr (kLanesPerThread == 1) {
    return times_sum<typename T::Pair>(x, weight, T::narrow(offsets));
  } else {
    float values[2], weights[2];
    T::widen(x, values), T::widen(weight, weights);
    unrolled<2>([&](uint32_t i) { values[i] = fmaf(values[i], weights[i], values[i] * offset); });
    return T::narrow(values);
  }
}

// RMSNorm in one pass. The input is multiplied by the norm's weight alone, in its own type, and the
// product's result is scaled once the squares are known. Every block reads the whole input, so at
// 32 tokens a pass of its own for the squares would add half to the traffic through L2.
template <typename T>
struct WeightedInput {
  static constexpr uint32_t kMostGroups = kMostNormedTokens / kMmaTokens, kParameterRows = 1;
  using State = DotProducts;

  static TRTAR_FN bool suits(const trtar_norm_matmul_args& args) {
    return args.kind == TRTAR_EPILOGUE_RMS_NORM && !args.wide_parameters &&
           (args.weight_offset == 0 || args.weight_offset == 1);
  }

  template <bool kWhole>
  TRTAR_FN void copy_parameter(uint32_t, uint32_t at, uint32_t to) const {
    copy_packet<kWhole>(static_cast<const char*>(args.norm_weight) + at,
                        2 * args.product.depth - at, to);
  }

  TRTAR_FN PerLane<Packet> parameters(uint32_t address, uint32_t, int32_t) const {
    return load_matrices([&](uint32_t lane) { return address + lane / 8 * sizeof(Packet); });
  }

  TRTAR_FN void prepare(PerLane<Packet>& weights, uint32_t, PerLane<Packet>& tokens,
                        State& dots) const {
    PerLane<Packet> given = tokens;
    each_lane([&](uint32_t lane) {
      unrolled<4>([&](uint32_t i) {
        uint32_t& word = tokens[lane].words[i];
        word = weighted<T>(word, weights[lane].words[i], args.weight_offset);
      });
    });
    dots.add<T>(given, given, tokens);
  }

  TRTAR_FN void finish(uint32_t first_token, State& dots) const { dots.publish(first_token); }

  // False if a token's weighted input y has overflowed, or lies so near float16's subnormals that
  // it has lost bits. With x for the input, an infinity in y shows in x . y, and |x . y| / |x| is a
  // lower bound on |y|.
  TRTAR_FN bool is_accurate(float squares, float cross) const {
    constexpr float kLeastMeanSquare = 0x1p-26f;
    return (cross * cross * args.inverse_depth >= kLeastMeanSquare * squares) &
           (fabsf(cross) < INFINITY);
  }

  const trtar_norm_matmul_args& args;
};

// Any norm, in float32 and rounded once, as by a kernel of its own. It needs the statistics first.
template <typename T>
struct NormedInput {
  static constexpr uint32_t kMostGroups = kMostNormedTokens / kMmaTokens;
  // The weight and the shift. In float32, each has a second row for the second half of each packet.
  static constexpr uint32_t kParameterRows = 4;
  struct Parameters {
    PerLane<float[8]> weight, shift;
  };
  struct State {};

  // What the block knows of each token while shared memory holds the stages.
  struct Tokens {
    Statistics statistics[kMostNormedTokens];
    bool are_done[kMostNormedTokens];
  };
  static TRTAR_FN Tokens& tokens() { return block_shared<Tokens>(); }

  // All threads of the block call it.
  TRTAR_FN void find_statistics() const {
    TRTAR_NO_UNROLL
    for (uint32_t first = 0; first < args.product.tokens; first += kMmaTokens)
      args.product.is_whole ? add_up<WholeTensor<false>, 16>(first) : add_up<AnyTensor, 1>(first);
    block_sync();
    // A warp takes a token, as it may have to read the row again.
    TRTAR_NO_UNROLL
    for (uint32_t token = warp(); token < args.product.tokens; token += kProductWarps) {
      float dots[2];
      PartialSums::over_slices(kProductWarps, dots, [&](uint32_t part, float* to) {
        PartialSums::get().load_moments(part, token, to);
      });
      Moments moments{0, dots[1], dots[0]};
      const bool is_layer = args.kind == TRTAR_EPILOGUE_LAYER_NORM;
      // A row of zeros is not centered either, but needs no second pass.
      if (is_layer && moments.squares != 0 && !moments.is_centered(args.inverse_depth))
        moments = moments_about_the_mean(token);
      if (!leads_warp()) continue;
      tokens().statistics[token] =
          is_layer ? layer_norm_statistics(moments, args.inverse_depth, args.eps)
                   : rms_norm_statistics(moments.squares, args.inverse_depth, args.eps);
    }
    block_sync();
  }

  template <bool kWhole>
  TRTAR_FN void copy_parameter(uint32_t row, uint32_t at, uint32_t to) const {
    const void* from = row >= 2 && args.shift ? args.shift : args.norm_weight;
    const uint32_t first = args.wide_parameters ? 2 * at + row % 2 * sizeof(Packet) : at;
    copy_packet<kWhole>(static_cast<const char*>(from) + first,
                        (2 * args.product.depth << args.wide_parameters) - first, to);
  }

  TRTAR_FN Parameters parameters(uint32_t address, uint32_t pitch, int32_t left) const {
    const char* rows = product_shared() + (address - product_shared_address());
    Parameters all;
    each_lane([&](uint32_t lane) {
      const uint32_t quarter = mma_quarter(lane);
      auto load = [&](const char* row, float* pair) {
        if (!args.wide_parameters)
          return T::widen(reinterpret_cast<const uint32_t*>(row)[quarter], pair);
        const float* half = reinterpret_cast<const float*>(row + quarter / 2 * pitch);
        unrolled<2>([&](uint32_t i) { pair[i] = half[quarter % 2 * 2 + i]; });
      };
      unrolled<4>([&](uint32_t i) {
        load(rows + i * sizeof(Packet), all.weight[lane] + 2 * i);
        load(rows + i * sizeof(Packet) + 2 * pitch, all.shift[lane] + 2 * i);
      });
      unrolled<8>([&](uint32_t i) {
        // The zeros behind a row's end can lie so far from its mean that they overflow when normed,
        // so their weight stays zero.
        const int32_t at = i / 2 * sizeof(Packet) + quarter * 4 + i % 2 * 2;
        if (at < left) all.weight[lane][i] += args.weight_offset;
        if (!args.shift) all.shift[lane][i] = 0;
      });
    });
    return all;
  }

  TRTAR_FN void prepare(Parameters& with, uint32_t first_token, PerLane<Packet>& tokens,
                        State&) const {
    each_lane([&](uint32_t lane) {
      const Statistics statistics = NormedInput::tokens().statistics[first_token + mma_row(lane)];
      Widened<T> x(tokens[lane]);
      unrolled<8>([&](uint32_t i) {
        x.values[i] =
            fmaf(statistics.normalised(x.values[i]), with.weight[lane][i], with.shift[lane][i]);
      });
      tokens[lane] = x.rounded();
    });
  }

  TRTAR_FN void finish(uint32_t, State&) const {}

  const trtar_norm_matmul_args& args;

 private:
  TRTAR_FN const uint16_t* row(uint32_t token) const {
    return static_cast<const uint16_t*>(args.product.input) + uint64_t{token} * args.product.depth;
  }

  // The squares and the sums of eight tokens, of which each warp takes a part.
  template <typename Tensor, uint32_t kBatch>
  TRTAR_FN void add_up(uint32_t first_token) const {
    constexpr uint32_t kStride = kProductWarps * kStepPackets;
    const float pair[] = {1, 1};
    PerLane<Packet> ones;
    each_lane([&](uint32_t lane) {
      unrolled<4>([&](uint32_t i) { ones[lane].words[i] = T::narrow(pair); });
    });
    DotProducts dots{};
    TRTAR_NO_UNROLL
    for (uint32_t first = warp() * kStepPackets; first * 8 < args.product.depth;
         first += kBatch * kStride) {
      PerLane<Packet> packets[kBatch];
      each_lane([&](uint32_t lane) {
        const uint32_t token = first_token + mma_row(lane);
        const Tensor input(row(token), token < args.product.tokens ? 2 * args.product.depth : 0);
        unrolled<kBatch>([&](uint32_t i) {
          packets[i][lane] = input.load(first + i * kStride + mma_quarter(lane));
        });
      });
      unrolled<kBatch>([&](uint32_t i) { dots.add<T>(packets[i], packets[i], ones); });
    }
    dots.publish(first_token);
  }

  // For LayerNorm of a row whose mean is far from zero, which is rare.
  TRTAR_FN Moments moments_about_the_mean(uint32_t token) const {
    return centered_moments(args.inverse_depth, [&](uint32_t lane, float center) {
      Moments own{center, 0, 0};
      TRTAR_NO_UNROLL
      for (uint32_t at = lane; at < args.product.depth; at += kLanes) {
        const float deviation = widen<T>(row(token)[at]) - center;
        own.sum += deviation, own.squares = fmaf(deviation, deviation, own.squares);
      }
      return own;
    });
  }
};

}  // namespace trtar
