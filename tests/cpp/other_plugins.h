// Takes the plugins for the fused norms and the exchanges through the builder's calls,
// serialisation and a run.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>

#include "stand_in.h"

// An expression builder that evaluates each shape at once. A dynamic extent is -1.
class Arithmetic : public IExprBuilder {
 public:
  Arithmetic() { mImpl = &operations_; }

 private:
  struct Extent : IDimensionExpr, apiv::VDimensionExpr {
    explicit Extent(int64_t value) : value(value) { mImpl = this; }
    bool isConstant() const override { return value >= 0; }
    int64_t getConstantValue() const override { return value; }
    bool isSizeTensor() const override { return false; }
    int64_t value;
  };

  struct : apiv::VExprBuilder {
    const IDimensionExpr* constant(int64_t value) override { return &extents.emplace_back(value); }
    const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                            const IDimensionExpr&) override {
      return nullptr;
    }
    const IDimensionExpr* operation(DimensionOperation which, const IDimensionExpr& first,
                                    const IDimensionExpr& second) override {
      const int64_t a = first.getConstantValue(), b = second.getConstantValue();
      CHECK(which == DimensionOperation::kPROD || which == DimensionOperation::kFLOOR_DIV);
      return constant(a < 0 ? -1 : which == DimensionOperation::kPROD ? a * b : a / b);
    }
    std::deque<Extent> extents;
  } operations_;
};

using Shape = std::vector<int64_t>;
using Tensors = std::vector<PluginTensorDesc>;

inline PluginTensorDesc tensor(const Shape& shape, DataType type = DataType::kFLOAT) {
  PluginTensorDesc desc{{int32_t(shape.size()), {}}, type, TensorFormat::kLINEAR, 1};
  std::copy(shape.begin(), shape.end(), desc.dims.d);
  return desc;
}

inline PluginField integer(const char* name, const int& value) {
  return {name, &value, PluginFieldType::kINT32, 1};
}

inline PluginField real(const char* name, const float& value) {
  return {name, &value, PluginFieldType::kFLOAT32, 1};
}

struct Layer {
  Plugin plugin;
  Shape output;
  DataType first_output_type = DataType::kFLOAT;
};

// Makes the builder's calls, and returns the layer as it would be loaded from the engine. Returns
// nothing if the plugin refuses any of them.
inline std::optional<Layer> build(const char* name, const Fields& fields, const Tensors& inputs) {
  const Plugin plugin = create(fields, TensorRTPhase::kBUILD, name);
  if (!plugin) return {};
  auto& builder = static_cast<IPluginV3OneBuild&>(
      *plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
  const int32_t count = inputs.size(), outputs = builder.getNbOutputs();
  Arithmetic arithmetic;
  DataType types[8]{};
  DimsExprs shapes[8]{};
  DynamicPluginTensorDesc descs[8]{};
  for (int32_t i = 0; i < count + outputs; ++i) descs[i].desc = inputs[i < count ? i : 0];
  for (int32_t i = 0; i < count; ++i) {
    types[i] = inputs[i].type, shapes[i].nbDims = inputs[i].dims.nbDims;
    for (int32_t axis = 0; axis < shapes[i].nbDims; ++axis)
      shapes[i].d[axis] = arithmetic.constant(inputs[i].dims.d[axis]);
  }
  if (builder.getOutputDataTypes(types + count, outputs, types, count) ||
      builder.getOutputShapes(shapes, count, nullptr, 0, shapes + count, outputs, arithmetic) ||
      builder.configurePlugin(descs, count, descs + count, outputs)) {
    return {};
  }
  const int32_t last = count + outputs - 1;
  for (int32_t i = 0; i <= last; ++i) {
    // Of a float16 and a float32 tensor, only the declared one suits those before it.
    descs[i].desc.type = types[i] == DataType::kHALF ? DataType::kFLOAT : DataType::kHALF;
    CHECK(i == 0 || !builder.supportsFormatCombination(i, descs, count, outputs));
    descs[i].desc.type = types[i];
    CHECK(builder.supportsFormatCombination(i, descs, count, outputs));
  }
  CHECK(types[last] == types[0]);
  Layer layer{load(state_of(plugin), name), {}, types[count]};
  for (int32_t axis = 0; axis < shapes[last].nbDims; ++axis)
    layer.output.push_back(shapes[last].d[axis]->getConstantValue());
  return layer;
}

using Values = std::vector<float>;

// Runs the layer on two ranks, with rank 1's first input ten times rank 0's. Returns each rank's
// outputs end to end, or empty vectors if enqueue fails.
inline std::array<Values, 2> run(const Layer& layer, const Tensors& inputs,
                                 const std::vector<Values>& values, size_t outputs, size_t each) {
  Pair pair;
  const auto attached = pair.attach_all(layer.plugin);
  std::array<Values, 2> results;
  for (int rank : {0, 1}) {
    const void* from[5];
    for (size_t i = 0; i < values.size(); ++i) {
      float* to = io[rank][0].tensor + 16 * i;
      std::transform(values[i].begin(), values[i].end(), to,
                     [&](float x) { return rank && !i ? 10 * x : x; });
      from[i] = to;
    }
    void* to[] = {io[rank][1].tensor, io[rank][1].tensor + each};
    if (runtime(attached[rank])
            .enqueue(inputs.data(), nullptr, from, to, nullptr, io[rank][0].stream))
      return {};
  }
  for (int rank : {0, 1}) {
    CHECK(trtar_comm_synchronize(pair.comms[rank], io[rank][0].stream) == TRTAR_OK);
    results[rank].assign(io[rank][1].tensor, io[rank][1].tensor + outputs * each);
  }
  return results;
}

inline void norm_plugin() {
  const char* name = "AllReduceRmsNorm";
  const auto any = tensor({-1, 2}), one = tensor({1, 2}), row = tensor({2});
  const float eps = 48, negative = -1;
  const Fields fields{real("eps", eps)};
  const auto biased = build(name, fields, {any, any, row, one}),
             plain = build(name, fields, {any, any, row});
  CHECK(biased && plain && biased->output == (Shape{-1, 2}));
  const Values wanted{1, -1.5, 4, -4};
  CHECK(run(*biased, {one, one, row, one}, {{1, 2}, {-8, -26}, {2, 3}, {1, 0}}, 2, 2)[0] == wanted);
  CHECK(run(*plain, {one, one, row}, {{1, 2}, {-7, -26}, {2, 3}}, 2, 2)[1] == wanted);
  CHECK(run(*plain, {one, tensor({2, 2}), row}, {{}, {}, {}}, 2, 2)[0].empty());

  // Only the builder or a change of shape tells a plugin how many inputs it has.
  const Layer untold{create(fields, TensorRTPhase::kRUNTIME, name), {}};
  CHECK(run(untold, {one, one, row, one}, {{}, {}, {}, {}}, 2, 2)[0].empty());

  const auto wide = tensor({1, 32769});
  CHECK(!build(name, {}, {any, any, tensor({3})}) && !build(name, {}, {wide, wide, wide}));
  CHECK(!build(name, {}, {any, any, tensor({2}, DataType::kHALF)}) && !build(name, {}, {any, any}));
  CHECK(!build(name, {real("eps", negative)}, {any, any, row}));
  CHECK(!build(name, {real("out_scale", negative)}, {any, any, row}));
}

// The new residual is {4, -4} or {5, -3}, which both norms turn into {0.5, -0.5}.
inline void epilogue_plugins() {
  const char *rms = "AllReduceRmsNorm", *layer = "AllReduceLayerNorm";
  const auto any = tensor({-1, 2}), one = tensor({1, 2}), row = tensor({2});
  const float eps = 48, scale = 0.5;
  const int offset = 1;
  const auto gemma =
      build(rms, {real("eps", eps), integer("weight_offset", offset)}, {any, any, row});
  CHECK(run(*gemma, {one, one, row}, {{1, 2}, {-7, -26}, {1, 2}}, 2, 2)[0] ==
        (Values{1, -1.5, 4, -4}));
  const auto biased = build(layer, {real("eps", eps)}, {any, any, row, row, row});
  CHECK(run(*biased, {one, one, row, row, row}, {{1, 2}, {-7, -25}, {2, 3}, {10, 20}, {1, 0}}, 2,
            2)[1] == (Values{11, 18.5, 5, -3}));

  const auto fp8 = build(layer, {real("eps", eps), real("out_scale", scale)}, {any, any, row, row});
  CHECK(fp8 && fp8->first_output_type == DataType::kFP8);
  const auto got = run(*fp8, {one, one, row, row}, {{1, 2}, {-6, -25}, {2, 3}, {0, -999}}, 2, 2)[1];
  CHECK(!std::memcmp(got.data(), "\x40\xfe", 2) && got[2] == 5 && got[3] == -3);

  const auto half = tensor({-1, 2}, DataType::kHALF), half_row = tensor({2}, DataType::kHALF);
  CHECK(build(rms, {}, {half, half, row, half_row}) && build(rms, {}, {half, half, half_row}));
  CHECK(build(layer, {}, {half, half, row, row}) && !build(layer, {}, {half, half, row, half_row}));
  CHECK(!build(rms, {}, {half, half, row, row}) && !build(layer, {}, {any, any, row}));
  CHECK(!build(layer, {}, {any, any, row, tensor({3})}));
}

inline void exchange_plugins() {
  static const int two = 2, last = -1;
  const Fields on_first{integer("world_size", two)}, on_last{on_first[0], integer("axis", last)};
  const auto any = tensor({-1, 2}), square = tensor({2, 2}),
             whole = tensor({2, 2}, DataType::kINT32);
  auto gives = [&](const char* name, const Fields& fields, PluginTensorDesc input, Shape shape,
                   Values on_rank_1) {
    const auto layer = build(name, fields, {input});
    return layer && layer->output == shape &&
           run(*layer, {input}, {{1, 2, 3, 4}}, 1, on_rank_1.size())[1] == on_rank_1;
  };
  CHECK(gives("AllGather", on_first, square, {4, 2}, {1, 2, 3, 4, 10, 20, 30, 40}));
  CHECK(gives("AllGather", on_last, whole, {2, 4}, {1, 2, 10, 20, 3, 4, 30, 40}));
  CHECK(gives("ReduceScatter", on_first, square, {1, 2}, {33, 44}));
  CHECK(gives("ReduceScatter", on_last, square, {2, 1}, {22, 44}));
  CHECK(gives("AllToAll", {}, whole, {2, 2}, {3, 4, 30, 40}));
  CHECK(gives("AllToAll", on_last, square, {2, 2}, {2, 20, 4, 40}));

  CHECK(!build("AllGather", {}, {any}) && !build("ReduceScatter", on_last, {tensor({-1, 3})}));
  CHECK(!build("AllToAll", {integer("axis", two)}, {square}) &&
        !build("ReduceScatter", on_first, {whole}));
  CHECK(run(*build("AllToAll", {}, {any}), {tensor({3, 2})}, {{}}, 1, 6)[0].empty());
}

inline void other_plugins() {
  norm_plugin();
  epilogue_plugins();
  exchange_plugins();
}
