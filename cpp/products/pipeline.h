// The inner loop of the products: a block multiplies some rows of a weight by up to 64 tokens.
//
// With so few tokens, the time is that of reading the weight. So its rows are the tall operand of
// the tensor cores, and each is read once. Copies to shared memory run several steps ahead.
//
// In a step, each warp takes 32 elements of a tile of 32 rows. The warps have a tile each, or
// several share one and take slices of its depth in turn. That division does not depend on the
// tokens, so nor do the bits of a token's result.
#pragma once

#include "products/mma.h"
#include "protocol/tensor.h"

namespace trtar {

constexpr uint32_t kTileRows = TRTAR_PRODUCT_TILE_ROWS, kMostTokens = TRTAR_PRODUCT_TOKENS;

TRTAR_FN uint32_t slices_of(const trtar_product& product) {
  return kProductWarps >> product.log_tiles;
}

// Spreads `body(i)` over the block's threads.
template <typename Body>
TRTAR_FN void each_below(uint32_t count, Body body) {
  TRTAR_NO_UNROLL
  for (uint32_t i = thread(); i < count; i += threads()) body(i);
}

// Each warp's part of its tile's sums. They take the place of the steps in shared memory.
struct alignas(16) PartialSums {
  static TRTAR_FN PartialSums& get() { return *reinterpret_cast<PartialSums*>(product_shared()); }

  // Adds up what `load(slice, values)` gives for each slice. The steps double, so that the loads of
  // each overlap.
  template <uint32_t kCount, uint32_t kFirst = 1, typename Load>
  static TRTAR_FN void over_slices(uint32_t slices, float (&sums)[kCount], Load load) {
    if constexpr (kFirst == 1) load(0, sums);
    if constexpr (kFirst < kProductWarps) {
      if (slices == kFirst) return;
      unrolled<kFirst>([&](uint32_t slice) {
        float more[kCount];
        load(kFirst + slice, more);
        unrolled<kCount>([&](uint32_t i) { sums[i] += more[i]; });
      });
      over_slices<kCount, 2 * kFirst>(slices, sums, load);
    }
  }

  // A slice's sums of `kCount` rows, from a multiple of that on. Rows count through the block's
  // tiles.
  template <uint32_t kCount>
  TRTAR_FN void load(uint32_t slices, uint32_t slice, uint32_t token, uint32_t row,
                     float* to) const {
    const float* from = &of[row / kTileRows * slices][token][row % kTileRows / kCount * kCount];
    unrolled<kCount>([&](uint32_t i) { to[i] = from[slice * sizeof(of[0]) / sizeof(float) + i]; });
  }

  TRTAR_FN void load_moments(uint32_t slice, uint32_t token, float* to) const {
    unrolled<2>([&](uint32_t i) { to[i] = moments[slice][token][i]; });
  }

  // The padding spreads a warp's stores over all banks.
  float of[kProductWarps][kMostTokens][kTileRows + 4];
  // Two sums over each token's input, for a norm.
  float moments[kProductWarps][kMostTokens][2];
};
static_assert(sizeof(PartialSums) <= kProductSharedBytes);

// Copies the packet at `from`, of which `bytes` lie within its row, and zeros for the rest. A row
// that may not start or end on a packet's boundary goes element by element, which is several times
// as slow.
template <bool kWhole, bool kIsWeight = false>
TRTAR_FN void copy_packet(const char* from, int32_t bytes, uint32_t to) {
  if (kWhole) return start_copy<kIsWeight>(bytes > 0, from, to);
  auto* halves = reinterpret_cast<uint16_t*>(product_shared() + (to - product_shared_address()));
  TRTAR_NO_UNROLL
  for (int32_t i = 0; i < 8; ++i)
    halves[i] = 2 * i < bytes ? reinterpret_cast<const uint16_t*>(from)[i] : 0;
}

// How a product takes its input, if it does so unchanged. products/norms.h has the other ways.
struct PlainInput {
  static constexpr uint32_t kMostGroups = kMostTokens / kMmaTokens;
  // The rows that a step needs in shared memory beside the input, and how the packet that starts so
  // many bytes into the input's row gets there.
  static constexpr uint32_t kParameterRows = 0;
  template <bool kWhole>
  TRTAR_FN void copy_parameter(uint32_t, uint32_t, uint32_t) const {}
  // What a warp needs of those rows, given their address, their pitch, and the bytes from there to
  // the end of the input's row.
  struct Parameters {};
  TRTAR_FN Parameters parameters(uint32_t, uint32_t, int32_t) const { return {}; }
  // Changes a group of tokens before it is multiplied. `State` is carried from step to step.
  struct State {};
  TRTAR_FN void prepare(Parameters&, uint32_t, PerLane<Packet>&, State&) const {}
  TRTAR_FN void finish(uint32_t, State&) const {}
};

// The rows of the weight that a block has. With a gate, the second half of them are the gate's.
struct BlockRows {
  TRTAR_FN BlockRows(const trtar_product& product, uint32_t worker)
      : product(product),
        count(kTileRows << product.log_tiles),
        first((product.first_tile + (worker << product.log_tiles)) *
              (product.gate ? kTileRows / 2 : kTileRows)) {}

  // The output's column that a row gives.
  TRTAR_FN uint32_t column_of(uint32_t row) const {
    return first + (product.gate ? row & (count / 2 - 1) : row);
  }

  TRTAR_FN const char* start_of(uint32_t row) const {
    const void* weight = product.gate && row >= count / 2 ? product.gate : product.weight;
    return static_cast<const char*>(weight) + uint64_t{column_of(row)} * product.row_bytes;
  }

  const trtar_product& product;
  const uint32_t count, first;
};

// All threads of the block call `start` and then `finish`.
//
// A stage is a step's place in shared memory. It holds that step's packets of each row of the
// weight, of each token and of each parameter. The block copies them in passes, in which
// neighbouring lanes take neighbouring packets. With 8 warps, a step's instructions run almost in
// sequence, so all that can be is worked out beforehand.
template <typename T, typename Input>
class Pipeline {
 public:
  TRTAR_FN Pipeline(const BlockRows& rows, const trtar_stages& stages, const Input& input = {})
      : product_(rows.product), stages_(stages), input_(input) {
    const uint32_t log_pass_rows = product_.log_tiles + 3;
    each_lane([&](uint32_t lane) {
      const uint32_t index = warp() * kLanes + lane, row = index >> log_columns();
      const uint32_t column = index - (row << log_columns()), at = column * sizeof(Packet);
      auto passes_below = [&](int32_t end) {
        return end > int32_t(row) ? ((end - row - 1) >> log_pass_rows) + 1 : 0;
      };
      Copier& own = copiers_[lane];
      own.rows[0] = rows.start_of(row) + at, own.rows[1] = rows.start_of(row + rows.count / 2) + at;
      own.rows[2] =
          static_cast<const char*>(product_.input) + at + uint64_t{row} * product_.row_bytes;
      unrolled<3>([&](uint32_t i) { compute_now(own.rows[i]); });
      const uint32_t weight_passes =
          (1 << smaller(passes_below(product_.width - rows.first), 4)) - 1;
      own.passes = afresh((product_.gate ? weight_passes % 4 * 5 : weight_passes) |
                          ((16 << passes_below(product_.tokens)) - 16));
      own.left = afresh(product_.row_bytes - at), own.to = afresh(offset_of(row, column));
    });
  }

  // Fills the stages.
  TRTAR_FN void start() {
    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < stages_.count; ++i) {
      copy_next<Input::kMostGroups>(i * product_.pitch < product_.row_bytes,
                                    first_stage_ + i * stages_.bytes);
    }
  }

  // Leaves the result in `PartialSums`. It triggers the next launch at once, while every
  // multiprocessor has room for exactly one more block. Later, two could land where a block has
  // ended.
  TRTAR_FN void finish() {
    pdl_trigger();
    if (stages_.groups == 1) return run<1>();
    if (stages_.groups == 2) return run<2>();
    if (stages_.groups == 4) return run<4>();
    if constexpr (Input::kMostGroups > 4) run<Input::kMostGroups>();
  }

 private:
  static constexpr uint32_t kPassBytes = kProductWarps * kLanes * sizeof(Packet),
                            kWeightBytes = 4 * kPassBytes;
  static_assert(2 * (kWeightBytes + (Input::kMostGroups * kMmaTokens + Input::kParameterRows) *
                                        kProductWarps * 64) <=
                kProductSharedBytes);

  // What a lane needs for its next copies.
  struct Copier {
    // Its packet of its first row in each half of the block's, and in the input.
    const char* rows[3];
    int32_t left;     // the bytes from there to the end of a row
    uint32_t to;      // its place in a pass
    uint32_t passes;  // a bit for each pass in which its row exists
  };

  TRTAR_FN uint32_t log_columns() const { return kLogProductWarps + 2 - product_.log_tiles; }

  // Eight rows' packets of one column are read at once. Permuting each row's packets within a cache
  // line puts those in different banks.
  TRTAR_FN uint32_t offset_of(uint32_t row, uint32_t column) const {
    const uint32_t permutation = log_columns() > 2 ? row % 8 : row / 2 % 4;
    return ((row << log_columns()) + (column ^ permutation)) * sizeof(Packet);
  }

  // Rows that are not whole have the most groups, so that the other loops need no code for them.
  template <uint32_t kGroups>
  TRTAR_FN void copy_next(bool exists, uint32_t stage) {
    const bool is_whole = kGroups != Input::kMostGroups || product_.is_whole;
    if (exists)
      __builtin_expect(is_whole, 1) ? copy_step<true, kGroups>(stage)
                                    : copy_step<false, kGroups>(stage);
    end_group_of_copies();
  }

  template <bool kWhole, uint32_t kGroups>
  TRTAR_FN void copy_step(uint32_t stage) {
    each_lane([&](uint32_t lane) {
      Copier& own = copiers_[lane];
      // Out of the loop over the steps, the compiler would hoist a register for each pass.
      const uint32_t passes = kGroups > 4 ? afresh(own.passes) : own.passes;
      const char* from = nullptr;
      auto copy = [&](uint32_t pass) {
        from = pass == 0   ? own.rows[0]
               : pass == 2 ? own.rows[1]
               : pass == 4 ? own.rows[2]
                           : from + product_.pass_step;
        compute_now(from);
        if (!(passes >> pass & 1)) return;
        const uint32_t to = stage + own.to + pass * kPassBytes;
        pass < 4 ? copy_packet<kWhole, true>(from, own.left, to)
                 : copy_packet<kWhole>(from, own.left, to);
      };
      if constexpr (kWhole) {
        unrolled<4 + kGroups>(copy);
      } else {
        TRTAR_NO_UNROLL
        for (uint32_t pass = 0; pass < 4 + kGroups; ++pass) copy(pass);
      }
      const uint32_t index = thread() * kLanesPerThread + lane % kLanesPerThread;
      if (index * sizeof(Packet) < Input::kParameterRows * product_.pitch) {
        input_.template copy_parameter<kWhole>(index >> log_columns(),
                                               product_.row_bytes - own.left,
                                               parameters_of(stage) + index * sizeof(Packet));
      }
      unrolled<3>([&](uint32_t i) { own.rows[i] += product_.pitch; });
      own.left -= product_.pitch;
    });
  }

  TRTAR_FN uint32_t parameters_of(uint32_t stage) const {
    return stage + stages_.bytes - Input::kParameterRows * product_.pitch;
  }

  // Waits for the whole block's copies to the oldest stage, or with `kSkipped` to the one after it.
  template <uint32_t kSkipped>
  TRTAR_FN void await_stage() const {
    await_copies<3 - kSkipped>();
    if (stages_.count < 4) await_copies<2 - kSkipped>();
    if (stages_.count < 3) await_copies<1 - kSkipped>();
    block_sync();
  }

  // Four operands of eight rows. A load takes half the depth of two, as an instruction wants them.
  TRTAR_FN void load_weights(uint32_t stage, PerLane<uint32_t>& at,
                             PerLane<Packet> (&to)[4]) const {
    unrolled<4>([&](uint32_t i) {
      const uint32_t half = i / 2, second = i % 2;
      PerLane<Packet> words = load_matrices([&](uint32_t lane) {
        return stage + half * kMmaRows * product_.pitch + (at[lane] ^ second * 2 * sizeof(Packet));
      });
      each_lane([&](uint32_t lane) {
        unrolled<4>([&](uint32_t j) {
          to[2 * half + j % 2][lane].words[2 * second + j / 2] = words[lane].words[j];
        });
      });
    });
  }

  template <uint32_t kGroups>
  TRTAR_FN void run() {
    const uint32_t tile = (warp() << product_.log_tiles) / kProductWarps;
    const uint32_t first_column = (warp() * kStepPackets) & ((1 << log_columns()) - 1);
    PerLane<uint32_t> weights_at, tokens_at;
    each_lane([&](uint32_t lane) {
      weights_at[lane] = afresh(offset_of(tile * kTileRows + lane % 16, first_column + lane / 16));
      tokens_at[lane] = afresh(kWeightBytes + offset_of(lane % 8, first_column + lane / 8));
    });
    Accumulator sums[kGroups][2] = {};
    typename Input::State states[kGroups] = {};
    const uint32_t last_stage = first_stage_ + (stages_.count - 1) * stages_.bytes;
    uint32_t stage = first_stage_;
    // With four groups the arithmetic would keep the copies waiting, so a warp takes its operands,
    // refills their stage, and multiplies meanwhile. That saves a twentieth, and one barrier a
    // step.
    constexpr bool kRefillsFirst = kGroups == 4;
    if (kRefillsFirst) await_stage<0>();
    TRTAR_NO_UNROLL
    for (int32_t left = product_.row_bytes; left > 0; left -= product_.pitch) {
      if (!kRefillsFirst) await_stage<0>();
      PerLane<Packet> weights[4], tokens[kGroups];
      load_weights(stage, weights_at, weights);
      const uint32_t at = first_column * sizeof(Packet);
      auto parameters = input_.parameters(parameters_of(stage) + at, product_.pitch, left - at);
      auto load_tokens = [&](uint32_t group) {
        tokens[group] = load_matrices([&](uint32_t lane) {
          return stage + group * kMmaTokens * product_.pitch + tokens_at[lane];
        });
      };
      auto refill = [&] {
        copy_next<kGroups>(left > int32_t(stages_.count * product_.pitch), stage);
        stage = stage == last_stage ? first_stage_ : stage + stages_.bytes;
      };
      if (kRefillsFirst) unrolled<kGroups>(load_tokens), await_stage<1>(), refill();
      unrolled<kGroups>([&](uint32_t group) {
        // This also keeps the compiler from loading eight groups at once, for which it has no room.
        if (group >= 4 && group / 2 * 2 * kMmaTokens >= product_.tokens) return;
        if (!kRefillsFirst) load_tokens(group);
        input_.prepare(parameters, group * kMmaTokens, tokens[group], states[group]);
        unrolled<2>([&](uint32_t half) {
          multiply_add<T>(sums[group][half], weights[2 * half], weights[2 * half + 1],
                          tokens[group]);
        });
      });
      if (!kRefillsFirst) block_sync(), refill();
    }

    unrolled<kGroups>([&](uint32_t group) {
      unrolled<2>([&](uint32_t half) {
        each_sum(sums[group][half], [&](uint32_t row, uint32_t token, float sum) {
          PartialSums::get().of[warp()][group * kMmaTokens + token][half * kMmaRows + row] = sum;
        });
      });
      input_.finish(group * kMmaTokens, states[group]);
    });
    block_sync();
  }

  const trtar_product& product_;
  const trtar_stages& stages_;
  const Input input_;
  const uint32_t first_stage_ = product_shared_address();
  PerLane<Copier> copiers_;
};

}  // namespace trtar
