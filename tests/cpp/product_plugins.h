// Takes the products' plugins through the builder's calls, serialisation and a run.
#pragma once

#include <cuda_fp16.h>

#include "other_plugins.h"

inline PluginTensorDesc halves(const Shape& shape) { return tensor(shape, DataType::kHALF); }

inline PluginField text(const char* name, const char* value) {
  return {name, value, PluginFieldType::kCHAR, int32_t(std::strlen(value))};
}

// Rank 1's output, where both ranks have the same inputs. It is empty if enqueue fails.
inline Values run_product(const Layer& layer, const Tensors& inputs,
                          const std::vector<Values>& values, size_t count) {
  Pair pair;
  const auto attached = pair.attach_all(layer.plugin);
  for (int rank : {0, 1}) {
    std::vector<const void*> from;
    for (const Values& input : values) {
      auto* to = reinterpret_cast<__half*>(io[rank][0].tensor + 16 * from.size());
      from.push_back(to), std::copy(input.begin(), input.end(), to);
    }
    void* to = io[rank][1].tensor;
    if (runtime(attached[rank])
            .enqueue(inputs.data(), nullptr, from.data(), &to, nullptr, io[rank][0].stream))
      return {};
  }
  for (int rank : {0, 1})
    CHECK(trtar_comm_synchronize(pair.comms[rank], io[rank][0].stream) == TRTAR_OK);
  const auto* output = reinterpret_cast<__half*>(io[1][1].tensor);
  return {output, output + count};
}

inline size_t scratch_for(const char* name, Tensors inputs, int64_t most_tokens) {
  const Plugin plugin = create({}, TensorRTPhase::kBUILD, name);
  std::vector<DynamicPluginTensorDesc> ranges;
  for (const PluginTensorDesc& desc : inputs) ranges.push_back({desc, {}, desc.dims, {}});
  ranges[0].max.d[0] = most_tokens;
  return static_cast<IPluginV3OneBuild*>(
             plugin->getCapabilityInterface(PluginCapabilityType::kBUILD))
      ->getWorkspaceSize(ranges.data(), ranges.size(), nullptr, 0);
}

inline void product_plugins() {
  const char *summed = "MatMulAllReduce", *normed = "NormMatMul";
  const auto any = halves({-1, 2}), one = halves({1, 2}), pair = halves({2});
  const auto weight = halves({3, 2}), three = halves({3}), any_out = halves({-1, 3});
  const Values matrix{1, 0, 0, 1, 1, 1};
  static const int yes = 1;
  const Fields both{integer("has_bias", yes), integer("has_residual", yes)};

  const auto plain = build(summed, {}, {any, weight}),
             full = build(summed, both, {any, weight, three, any_out});
  CHECK(plain && full && plain->output == (Shape{-1, 3}));
  CHECK(run_product(*plain, {one, weight}, {{1, 2}, matrix}, 3) == (Values{2, 4, 6}));
  CHECK(run_product(*full, {one, weight, three, halves({1, 3})},
                    {{1, 2}, matrix, {10, 20, 30}, {100, 0, 0}}, 3) == (Values{112, 24, 36}));
  CHECK(!build(summed, {}, {any, halves({2, 3})}) && !build(summed, both, {any, weight, three}));
  CHECK(!build(summed, both, {any, weight, three, any}) &&
        !build(summed, {}, {tensor({1, 2}), tensor({3, 2})}));

  // The norm turns {4, -4} and {5, -3} into {0.5, -0.5}. SiLU leaves 20 as it is, and makes 0 of 0.
  const float eps = 48;
  const auto rms = build(normed, {real("eps", eps)}, {any, pair, weight});
  CHECK(rms && rms->output == (Shape{-1, 3}));
  CHECK(run_product(*rms, {one, pair, weight}, {{4, -4}, {2, 6}, matrix}, 3) ==
        (Values{1, -3, -2}));
  const Fields all{real("eps", eps), text("norm", "layer"),    text("activation", "SiLU"),
                   both[0],          integer("has_gate", yes), integer("has_gate_bias", yes)};
  const auto gated = build(normed, all, {any, pair, weight, pair, three, weight, three});
  CHECK(run_product(*gated, {one, pair, weight, pair, three, weight, three},
                    {{5, -3}, {2, 6}, matrix, {1, 0}, {0, 0, 5}, matrix, {18, 3, 21}},
                    3) == (Values{40, 0, 80}));
  CHECK(build(normed, {}, {any, tensor({2}), weight}) && !build(normed, {}, {any, three, weight}));
  CHECK(!build(normed, {text("activation", "relu")}, {any, pair, weight}));

  CHECK(scratch_for(summed, {any, weight}, 64) == 0 && scratch_for(summed, {any, weight}, 65) > 0);
  CHECK(scratch_for(normed, {any, pair, weight}, 500) == trtar_product_scratch_bytes(500, 2, 3));
}
