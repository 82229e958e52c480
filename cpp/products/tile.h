// The inner loop of both products: a warp multiplies 32 rows of a weight by up to 32 tokens.
//
// With so few tokens, the time is that of reading the weight. So its rows are the tall operand of
// the tensor cores, and go straight from memory into registers. Each is read once, by one warp.
//
// The warps of a block take one tile of rows each, or several share a tile and each takes a part of
// its depth. That division does not depend on the tokens, so nor do the bits of a token's result.
#pragma once

#include "products/mma.h"
#include "protocol/tensor.h"

namespace trtar {

constexpr uint32_t kTileRows = TRTAR_PRODUCT_TILE_ROWS, kMostTokens = TRTAR_PRODUCT_TOKENS;

TRTAR_FN uint32_t first_tile_of(const trtar_product& product, uint32_t worker) {
  return product.first_tile + (worker << product.log_tiles);
}

// Each warp's part of its tile's sums. The padding spreads a warp's stores over all banks.
struct alignas(16) PartialSums {
  // The sums of `kCount` rows of a tile, over the warps that share it.
  template <uint32_t kCount>
  TRTAR_FN void add_up(const trtar_product& product, uint32_t tile, uint32_t token, uint32_t row,
                       float (&sums)[kCount]) const {
    const uint32_t sharers = kProductWarps >> product.log_tiles;
    unrolled<kCount>([&](uint32_t i) { sums[i] = 0; });
    unrolled<kProductWarps>([&](uint32_t part) {
      if (part >= sharers) return;
      // This lets the compiler load four at once.
      const float* own = &of[tile * sharers + part][token][row / kCount * kCount];
      unrolled<kCount>([&](uint32_t i) { sums[i] += own[i]; });
    });
  }

  float of[kProductWarps][kMostTokens][kTileRows + 4];
};

// How a product takes its input, if it does so unchanged. `NormedInput` is the other way.
struct PlainInput {
  // How many steps' loads the registers hold, beside 8, 16 and 32 tokens.
  static constexpr uint32_t kStepsAhead[] = {4, 3, 2};
  struct Parameters {};
  TRTAR_FN void load(uint32_t, Parameters&) const {}
  template <uint32_t kGroups>
  TRTAR_FN void prepare(uint32_t, Parameters&, PerLane<Packet> (&)[kGroups]) const {}
};

// Leaves the packet as it is unless it is wanted. Only a whole tensor has the loads that keep the
// weights streaming.
template <bool kWhole, bool kIsWeight>
TRTAR_FN void load_packet_if(bool wanted, const char* row, uint32_t column, uint32_t depth,
                             Packet& packet) {
  if (kWhole)
    return load_operand_if<kIsWeight>(wanted, reinterpret_cast<const Packet*>(row) + column,
                                      packet);
  if (wanted) packet = AnyTensor(row, 2 * uint64_t{depth}).load(column);
}

template <typename T>
class WarpTile {
 public:
  TRTAR_FN WarpTile(const trtar_product& product, uint32_t worker) : product_(product) {
    const uint32_t sharers = kProductWarps >> product.log_tiles;
    const uint32_t steps = (columns() + kStepPackets - 1) / kStepPackets;
    const uint32_t share = (steps + sharers - 1) / sharers * kStepPackets;
    first_row_ =
        (first_tile_of(product, worker) + warp() / sharers) * (product.gate ? kMmaRows : kTileRows);
    first_column_ = warp() % sharers * share;
    end_column_ = first_row_ < product.width ? smaller(first_column_ + share, columns()) : 0;
  }

  // A kernel's earlier neighbour may still be writing the weight, which is harmless to a prefetch.
  TRTAR_FN void prefetch() const {
    if (first_column_ >= end_column_ || !product_.is_whole) return;
    const uint32_t packets = smaller(end_column_ - first_column_, product_.prefetched_packets);
    each_lane([&](uint32_t lane) {
      prefetch_to_l2(reinterpret_cast<const Packet*>(weight_row(lane)) + first_column_, packets,
                     product_.prefetch_mode);
    });
  }

  template <typename Input>
  TRTAR_FN void multiply(const Input& input, PartialSums& partial) const {
    if (!product_.is_whole) {
      TRTAR_NO_UNROLL
      for (uint32_t first = 0; first < product_.tokens; first += kMmaTokens)
        run<false, 1, 1>(first, input, partial);
    } else if (product_.tokens <= kMmaTokens) {
      run<true, 1, Input::kStepsAhead[0]>(0, input, partial);
    } else if (product_.tokens <= 2 * kMmaTokens) {
      run<true, 2, Input::kStepsAhead[1]>(0, input, partial);
    } else {
      run<true, 4, Input::kStepsAhead[2]>(0, input, partial);
    }
  }

 private:
  TRTAR_FN uint32_t columns() const { return (product_.depth + 7) / 8; }

  // With a gate, a tile has 16 rows of the weight and then the same rows of the gate. Rows past the
  // end repeat the last, and their sums are not used.
  TRTAR_FN const char* weight_row(uint32_t row) const {
    const bool of_gate = product_.gate && row >= kMmaRows;
    const uint32_t index = smaller(first_row_ + row - of_gate * kMmaRows, product_.width - 1);
    return static_cast<const char*>(of_gate ? product_.gate : product_.weight) +
           2 * uint64_t{index} * product_.depth;
  }

  // Takes `kGroups` groups of eight tokens, and keeps the loads of `kAhead` steps in flight, which
  // is as many as the registers hold. A warp's loads return in order, so the input and its
  // parameters must be loaded as far ahead as the weight.
  template <bool kWhole, uint32_t kGroups, uint32_t kAhead, typename Input>
  TRTAR_FN void run(uint32_t first_token, const Input& input, PartialSums& partial) const {
    struct Step {
      PerLane<Packet> weights[4], inputs[kGroups];
      typename Input::Parameters parameters;
    };
    PerLane<const char*> rows[4], tokens;
    each_lane([&](uint32_t lane) {
      unrolled<4>([&](uint32_t i) { rows[i][lane] = weight_row(8 * i + mma_row(lane)); });
      tokens[lane] = static_cast<const char*>(product_.input) +
                     2 * uint64_t{first_token + mma_row(lane)} * product_.depth;
    });
    auto load = [&](uint32_t first_column, Step& step) {
      each_lane([&](uint32_t lane) {
        const uint32_t column = first_column + mma_packet(lane), depth = product_.depth;
        const bool exists = column < end_column_;
        unrolled<4>([&](uint32_t i) {
          load_packet_if<kWhole, true>(exists, rows[i][lane], column, depth, step.weights[i][lane]);
        });
        unrolled<kGroups>([&](uint32_t i) {
          const bool wanted =
              exists & (first_token + i * kMmaTokens + mma_row(lane) < product_.tokens);
          const char* row = tokens[lane] + 2 * uint64_t{i * kMmaTokens} * depth;
          load_packet_if<kWhole, false>(wanted, row, column, depth, step.inputs[i][lane]);
        });
      });
      input.load(first_column, step.parameters);
    };

    Step steps[kAhead] = {};
    Accumulator sums[2][kGroups] = {};
    unrolled<kAhead>([&](uint32_t i) { load(first_column_ + i * kStepPackets, steps[i]); });
    TRTAR_NO_UNROLL
    for (uint32_t column = first_column_; column < end_column_; column += kAhead * kStepPackets) {
      unrolled<kAhead>([&](uint32_t i) {
        if (column + i * kStepPackets >= end_column_) return;
        Step& step = steps[i];
        input.prepare(first_token, step.parameters, step.inputs);
        // Past the end, the packets still hold an earlier step's.
        each_lane([&](uint32_t lane) {
          if (column + i * kStepPackets + mma_packet(lane) < end_column_) return;
          unrolled<kGroups>([&](uint32_t group) { step.inputs[group][lane] = {}; });
        });
        unrolled<2 * kGroups>([&](uint32_t j) {
          const uint32_t half = j % 2, group = j / 2;
          multiply_add<T>(sums[half][group], step.weights[2 * half], step.weights[2 * half + 1],
                          step.inputs[group]);
        });
        load(column + (i + kAhead) * kStepPackets, step);
      });
    }

    unrolled<2 * kGroups>([&](uint32_t j) {
      each_sum(sums[j % 2][j / 2], [&](uint32_t row, uint32_t token, float sum) {
        partial.of[warp()][first_token + j / 2 * kMmaTokens + token][j % 2 * kMmaRows + row] = sum;
      });
    });
  }

  const trtar_product& product_;
  uint32_t first_row_, first_column_, end_column_;
};

// A row of an output, a residual or a bias.
TRTAR_FN AnyTensor row_of(const trtar_product& product, const void* tensor, uint32_t token) {
  const uint64_t bytes = 2 * uint64_t{product.width};
  return {static_cast<const char*>(tensor) + token * bytes, bytes};
}

}  // namespace trtar
