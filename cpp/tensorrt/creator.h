// What the two plugin adapters share.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <new>

#include "abi/tensorrt.h"

#define TRTAR_HAS_V3 (NV_TENSORRT_MAJOR >= 10)

namespace trtar {

namespace nv = nvinfer1;

static_assert(sizeof(trtar_field) == sizeof(nv::PluginField) &&
              offsetof(trtar_field, type) == offsetof(nv::PluginField, type));
static_assert(TRTAR_TRT_FLOAT16 == int(nv::DataType::kHALF) &&
              TRTAR_TRT_FP8 == int(nv::DataType::kFP8) &&
              TRTAR_FIELD_FLOAT32 == int(nv::PluginFieldType::kFLOAT32) &&
              TRTAR_FIELD_CHAR == int(nv::PluginFieldType::kCHAR) &&
              TRTAR_FIELD_BYTES == int(nv::PluginFieldType::kUNKNOWN) &&
              TRTAR_LOG_ERROR == int(nv::ILogger::Severity::kERROR));

#if TRTAR_HAS_V3
static_assert(TRTAR_TRT_BFLOAT16 == int(nv::DataType::kBF16) &&
              TRTAR_FIELD_INT64 == int(nv::PluginFieldType::kINT64));
using AnyCreator = nv::IPluginCreatorInterface;
#else
using AnyCreator = nv::IPluginCreator;
#endif

// A trtar_creator is the pointer that TensorRT's registry takes.
template <typename Creator>
Creator& creator_as(trtar_creator* creator) {
  return static_cast<Creator&>(*reinterpret_cast<AnyCreator*>(creator));
}

AnyCreator* new_v2_creator(const trtar_plugin_class& plugin_class);
AnyCreator* new_v3_creator(const trtar_plugin_class& plugin_class);

inline nv::PluginFieldCollection collection(const trtar_field* fields, int32_t count) {
  return {count, reinterpret_cast<const nv::PluginField*>(fields)};
}

inline nv::Dims vector_of(int64_t elements) {
  nv::Dims dims{};
  dims.nbDims = 1;
  dims.d[0] = elements;
  return dims;
}

// Owns the Rust side of a plugin, and converts TensorRT's types for it.
class Logic {
 public:
  Logic(const trtar_plugin_class& plugin_class, trtar_plugin* plugin)
      : class_(plugin_class), plugin_(plugin, plugin_class.destroy) {}

  static Logic from_fields(const trtar_plugin_class& plugin_class,
                           const nv::PluginFieldCollection* given, bool building) {
    auto* fields = given ? reinterpret_cast<const trtar_field*>(given->fields) : nullptr;
    return {plugin_class, plugin_class.create(fields, given ? given->nbFields : 0, building)};
  }

  // Null if the Rust side refused, or memory ran out.
  template <typename Adapter>
  Adapter* wrap() && {
    return plugin_ ? new (std::nothrow) Adapter(std::move(*this)) : nullptr;
  }

  const trtar_plugin_class& plugin_class() const { return class_; }
  Logic clone() const { return {class_, class_.clone(plugin_.get())}; }
  trtar_bytes state() const { return class_.state(plugin_.get()); }
  const char* description() const { return class_.description(plugin_.get()); }
  void attach() { class_.attach(plugin_.get()); }
  void detach() { class_.detach(plugin_.get()); }

  bool accepts(int32_t inputs, int32_t outputs) const { return class_.accepts(inputs, outputs); }

  // TensorRT tells a plugin the declared types only in a const method.
  bool declare_types(const nv::DataType* types, int32_t inputs) const {
    return class_.declare_types(plugin_.get(), reinterpret_cast<const int32_t*>(types), inputs);
  }

  nv::DataType output_type(int32_t output, nv::DataType first_input) const {
    return nv::DataType(class_.output_type(plugin_.get(), output, int32_t(first_input)));
  }

  // TensorRT has filled in `descs` only up to `position`.
  template <typename Desc>
  bool supports(int32_t position, const Desc* descs, int32_t inputs) const {
    trtar_tensor tensors[TRTAR_MAX_INPUTS + TRTAR_MAX_OUTPUTS];
    if (size_t(position) >= std::size(tensors)) return false;
    for (int32_t i = 0; i <= position; ++i) tensors[i] = describe(descs[i]);
    return class_.supports(plugin_.get(), tensors, position, inputs);
  }

  template <typename Desc>
  bool configure(const Desc* descs, int32_t inputs, int32_t outputs) {
    if (!accepts(inputs, outputs)) return false;
    trtar_tensor tensors[TRTAR_MAX_INPUTS];
    for (int32_t i = 0; i < inputs; ++i) tensors[i] = describe(descs[i]);
    return class_.configure(plugin_.get(), tensors, inputs);
  }

  nv::DimsExprs output_shape(const nv::DimsExprs* shapes, int32_t inputs,
                             nv::IExprBuilder& builder) const {
    nv::DimsExprs shape = shapes[0];
    const auto [axis, times, over, rows_of] = class_.scaling(plugin_.get(), shape.nbDims);
    // `configure` refuses a weight that is missing or has no axes.
    if (rows_of != 0 && rows_of < inputs && shapes[rows_of].nbDims > 0)
      shape.d[axis] = shapes[rows_of].d[0];
    auto scale = [&, axis = axis](nv::DimensionOperation operation, int32_t by) {
      if (by != 1)
        shape.d[axis] = builder.operation(operation, *shape.d[axis], *builder.constant(by));
    };
    scale(nv::DimensionOperation::kPROD, times);
    scale(nv::DimensionOperation::kFLOOR_DIV, over);
    return shape;
  }

  template <typename Desc>
  size_t scratch_bytes(const Desc* descs, int32_t inputs) const {
    trtar_tensor tensors[TRTAR_MAX_INPUTS];
    inputs = std::clamp<int32_t>(inputs, 0, TRTAR_MAX_INPUTS);
    for (int32_t i = 0; i < inputs; ++i) tensors[i] = describe(largest(descs[i]));
    return class_.scratch_bytes(plugin_.get(), tensors, inputs);
  }

  int32_t enqueue(const nv::PluginTensorDesc* descs, const void* const* inputs,
                  void* const* outputs, void* scratch, cudaStream_t stream) const {
    trtar_operands operands{{}, {}, {}, stream, scratch};
    for (int32_t i = 0, count = class_.input_count(plugin_.get()); i < count; ++i) {
      operands.tensors[i] = describe(descs[i]);
      if (inputs) operands.inputs[i] = inputs[i];
    }
    if (outputs) std::copy_n(outputs, class_.output_count, operands.outputs);
    return class_.enqueue(plugin_.get(), &operands) ? 0 : 1;
  }

 private:
  static nv::PluginTensorDesc largest(const nv::PluginTensorDesc& it) { return it; }

  static nv::PluginTensorDesc largest(nv::DynamicPluginTensorDesc it) {
    it.desc.dims = it.max;
    return it.desc;
  }

  static trtar_tensor describe(const nv::DynamicPluginTensorDesc& it) { return describe(it.desc); }

  static trtar_tensor describe(const nv::PluginTensorDesc& desc) {
    trtar_tensor tensor{
        int32_t(desc.type), desc.format == nv::TensorFormat::kLINEAR, desc.dims.nbDims, {}};
    std::copy_n(desc.dims.d, std::clamp(desc.dims.nbDims, 0, 8), tensor.shape);
    return tensor;
  }

  const trtar_plugin_class& class_;
  std::unique_ptr<trtar_plugin, void (*)(trtar_plugin*)> plugin_;
};

}  // namespace trtar
