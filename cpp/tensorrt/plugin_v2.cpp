// IPluginV2DynamicExt, for TensorRT 8.6. It does not tell a plugin whether an engine is being built
// or run. So one made from fields is taken to be in the build phase, and a deserialised one not.
#include <cstring>

#include "tensorrt/creator.h"

namespace trtar {
namespace {

class Plugin final : public nv::IPluginV2DynamicExt {
 public:
  explicit Plugin(Logic logic) : logic_(std::move(logic)) {}

  const char* getPluginType() const noexcept override { return logic_.plugin_class().name; }
  const char* getPluginVersion() const noexcept override { return logic_.plugin_class().version; }
  const char* getPluginNamespace() const noexcept override { return logic_.plugin_class().space; }
  void setPluginNamespace(const char*) noexcept override {}

  nv::IPluginV2DynamicExt* clone() const noexcept override {
    Plugin* copy = logic_.clone().wrap<Plugin>();
    if (copy) copy->types_accepted_ = types_accepted_;
    return copy;
  }

  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }

  int32_t getNbOutputs() const noexcept override { return logic_.plugin_class().output_count; }

  nv::DataType getOutputDataType(int32_t output, const nv::DataType* input_types,
                                 int32_t inputs) const noexcept override {
    types_accepted_ = logic_.declare_types(input_types, inputs);
    return inputs > 0 ? logic_.output_type(output, input_types[0]) : nv::DataType::kFLOAT;
  }

  nv::DimsExprs getOutputDimensions(int32_t, const nv::DimsExprs* input_shapes, int32_t inputs,
                                    nv::IExprBuilder& builder) noexcept override {
    return inputs > 0 ? logic_.output_shape(input_shapes, inputs, builder) : nv::DimsExprs{};
  }

  // The only method by which this interface can refuse a layer. TensorRT has filled in `tensors`
  // only up to `position`, so the inputs are checked together once it reaches the outputs.
  bool supportsFormatCombination(int32_t position, const nv::PluginTensorDesc* tensors,
                                 int32_t inputs, int32_t outputs) noexcept override {
    return types_accepted_ && logic_.supports(position, tensors, inputs) &&
           (position < inputs || logic_.configure(tensors, inputs, outputs));
  }

  void configurePlugin(const nv::DynamicPluginTensorDesc* tensors, int32_t inputs,
                       const nv::DynamicPluginTensorDesc*, int32_t outputs) noexcept override {
    logic_.configure(tensors, inputs, outputs);
  }

  size_t getWorkspaceSize(const nv::PluginTensorDesc* tensors, int32_t inputs,
                          const nv::PluginTensorDesc*, int32_t) const noexcept override {
    return logic_.scratch_bytes(tensors, inputs);
  }

  size_t getSerializationSize() const noexcept override { return logic_.state().size; }

  void serialize(void* buffer) const noexcept override {
    trtar_bytes state = logic_.state();
    std::memcpy(buffer, state.data, state.size);
  }

  void attachToContext(cudnnContext*, cublasContext*, nv::IGpuAllocator*) noexcept override {
    logic_.attach();
  }

  void detachFromContext() noexcept override { logic_.detach(); }

  int32_t enqueue(const nv::PluginTensorDesc* tensors, const nv::PluginTensorDesc*,
                  const void* const* inputs, void* const* outputs, void* scratch,
                  cudaStream_t stream) noexcept override {
    return logic_.enqueue(tensors, inputs, outputs, scratch, stream);
  }

 private:
  Logic logic_;
  mutable bool types_accepted_ = true;
};

class Creator final : public nv::IPluginCreator {
 public:
  explicit Creator(const trtar_plugin_class& plugin_class)
      : class_(plugin_class), fields_(collection(class_.fields, class_.field_count)) {}

  const char* getPluginName() const noexcept override { return class_.name; }
  const char* getPluginVersion() const noexcept override { return class_.version; }
  const char* getPluginNamespace() const noexcept override { return class_.space; }
  void setPluginNamespace(const char*) noexcept override {}
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  nv::IPluginV2* createPlugin(const char*,
                              const nv::PluginFieldCollection* given) noexcept override {
    return Logic::from_fields(class_, given, true).wrap<Plugin>();
  }

  nv::IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
    trtar_bytes state{static_cast<const uint8_t*>(data), size};
    return Logic(class_, class_.deserialize(state, false)).wrap<Plugin>();
  }

 private:
  const trtar_plugin_class& class_;
  nv::PluginFieldCollection fields_;
};

}  // namespace

AnyCreator* new_v2_creator(const trtar_plugin_class& plugin_class) {
  return new (std::nothrow) Creator(plugin_class);
}

}  // namespace trtar
