// What the two plugin adapters share.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>

#include "abi/tensorrt.h"

#define TRTAR_HAS_V3 (NV_TENSORRT_MAJOR >= 10)

namespace trtar {

namespace nv = nvinfer1;

static_assert(sizeof(trtar_field) == sizeof(nv::PluginField) &&
              offsetof(trtar_field, type) == offsetof(nv::PluginField, type));
static_assert(TRTAR_TRT_FLOAT16 == int(nv::DataType::kHALF) &&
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

// Owns the Rust side of a plugin, and speaks to it in TensorRT's types.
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

  bool supports(const nv::PluginTensorDesc& input, const nv::PluginTensorDesc& output) const {
    trtar_tensor in = describe(input), out = describe(output);
    return class_.supports(&in, &out);
  }

  int32_t enqueue(const nv::PluginTensorDesc& input, const void* const* inputs,
                  void* const* outputs, cudaStream_t stream) const {
    trtar_tensor tensor = describe(input);
    trtar_io io{inputs ? inputs[0] : nullptr, outputs ? outputs[0] : nullptr, stream};
    return class_.enqueue(plugin_.get(), &tensor, &io) ? 0 : 1;
  }

 private:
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
