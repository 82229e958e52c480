// IPluginV3, for TensorRT 10 and 11.
#include <cstring>

#include "tensorrt/creator.h"

#if TRTAR_HAS_V3

namespace trtar {
namespace {

// The one field of a serialised plugin.
constexpr const char* kStateField = "trtar_state";

class Plugin final : public nv::IPluginV3,
                     public nv::IPluginV3OneCore,
                     public nv::IPluginV3OneBuild,
                     public nv::IPluginV3OneRuntime {
 public:
  explicit Plugin(Logic logic) : logic_(std::move(logic)) {}

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    switch (type) {
      case nv::PluginCapabilityType::kCORE:
        return static_cast<nv::IPluginV3OneCore*>(this);
      case nv::PluginCapabilityType::kBUILD:
        return static_cast<nv::IPluginV3OneBuild*>(this);
      case nv::PluginCapabilityType::kRUNTIME:
        return static_cast<nv::IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  nv::IPluginV3* clone() noexcept override { return logic_.clone().wrap<Plugin>(); }

  const char* getPluginName() const noexcept override { return logic_.plugin_class().name; }
  const char* getPluginVersion() const noexcept override { return logic_.plugin_class().version; }
  const char* getPluginNamespace() const noexcept override { return logic_.plugin_class().space; }

  int32_t getNbOutputs() const noexcept override { return logic_.plugin_class().output_count; }
  const char* getTimingCacheID() noexcept override { return logic_.description(); }
  const char* getMetadataString() noexcept override { return logic_.description(); }

  int32_t getOutputDataTypes(nv::DataType* output_types, int32_t outputs,
                             const nv::DataType* input_types,
                             int32_t inputs) const noexcept override {
    if (!logic_.accepts(inputs, outputs) || !logic_.declare_types(input_types, inputs)) return 1;
    for (int32_t i = 0; i < outputs; ++i) output_types[i] = logic_.output_type(i, input_types[0]);
    return 0;
  }

  int32_t getOutputShapes(const nv::DimsExprs* input_shapes, int32_t inputs, const nv::DimsExprs*,
                          int32_t, nv::DimsExprs* output_shapes, int32_t outputs,
                          nv::IExprBuilder& builder) noexcept override {
    if (!logic_.accepts(inputs, outputs)) return 1;
    std::fill_n(output_shapes, outputs, logic_.output_shape(input_shapes, inputs, builder));
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const nv::DynamicPluginTensorDesc* tensors,
                                 int32_t inputs, int32_t) noexcept override {
    return logic_.supports(position, tensors, inputs);
  }

  int32_t configurePlugin(const nv::DynamicPluginTensorDesc* tensors, int32_t inputs,
                          const nv::DynamicPluginTensorDesc*, int32_t outputs) noexcept override {
    return !logic_.configure(tensors, inputs, outputs);
  }

  size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* tensors, int32_t inputs,
                          const nv::DynamicPluginTensorDesc*, int32_t) const noexcept override {
    return logic_.scratch_bytes(tensors, inputs);
  }

  int32_t onShapeChange(const nv::PluginTensorDesc* tensors, int32_t inputs,
                        const nv::PluginTensorDesc*, int32_t outputs) noexcept override {
    return !logic_.configure(tensors, inputs, outputs);
  }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    trtar_bytes state = logic_.state();
    state_ = {kStateField, state.data, nv::PluginFieldType::kUNKNOWN, int32_t(state.size)};
    return &serialized_;
  }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override {
    Logic attached = logic_.clone();
    attached.attach();
    return std::move(attached).wrap<Plugin>();
  }

  int32_t enqueue(const nv::PluginTensorDesc* tensors, const nv::PluginTensorDesc*,
                  const void* const* inputs, void* const* outputs, void* scratch,
                  cudaStream_t stream) noexcept override {
    return logic_.enqueue(tensors, inputs, outputs, scratch, stream);
  }

 private:
  Logic logic_;
  nv::PluginField state_;
  nv::PluginFieldCollection serialized_{1, &state_};
};

class Creator final : public nv::IPluginCreatorV3One {
 public:
  explicit Creator(const trtar_plugin_class& plugin_class)
      : class_(plugin_class), fields_(collection(class_.fields, class_.field_count)) {}

  const char* getPluginName() const noexcept override { return class_.name; }
  const char* getPluginVersion() const noexcept override { return class_.version; }
  const char* getPluginNamespace() const noexcept override { return class_.space; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  nv::IPluginV3* createPlugin(const char*, const nv::PluginFieldCollection* given,
                              nv::TensorRTPhase phase) noexcept override {
    bool building = phase == nv::TensorRTPhase::kBUILD;
    const nv::PluginField* only = given && given->nbFields == 1 ? given->fields : nullptr;
    if (!only || !only->name || std::strcmp(only->name, kStateField) != 0) {
      return Logic::from_fields(class_, given, building).wrap<Plugin>();
    }
    trtar_bytes state{static_cast<const uint8_t*>(only->data), size_t(std::max(only->length, 0))};
    return Logic(class_, class_.deserialize(state, building)).wrap<Plugin>();
  }

 private:
  const trtar_plugin_class& class_;
  nv::PluginFieldCollection fields_;
};

}  // namespace

AnyCreator* new_v3_creator(const trtar_plugin_class& plugin_class) {
  return new (std::nothrow) Creator(plugin_class);
}

}  // namespace trtar

#else

trtar::AnyCreator* trtar::new_v3_creator(const trtar_plugin_class&) { return nullptr; }

#endif
