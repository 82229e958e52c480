// Stands in for TensorRT where it has no builder. It knows a plugin only by TensorRT's interfaces,
// and calls them in TensorRT's order: create, clone, negotiate, serialise, destroy, deserialise,
// attach, shape, enqueue.
#include <string>
#include <vector>

#include "tensorrt/creator.h"

using namespace trtar;

struct trtar_layer {
  virtual ~trtar_layer() = default;
  virtual bool load(const trtar_layer_spec& spec) = 0;
  virtual bool reshape() = 0;
  virtual bool enqueue(const trtar_io& io) = 0;

  // The input, then the output.
  nv::DynamicPluginTensorDesc profile[2]{};
  nv::PluginTensorDesc tensors[2]{};
};

namespace {

// A symbolic shape. An all-reduce only copies it to its output, so it supports no arithmetic.
struct Shape : nv::IExprBuilder, nv::IDimensionExpr {
  bool is(const nv::DimsExprs& other) const { return other.nbDims == 1 && other.d[0] == this; }
  nv::DimsExprs exprs{1, {this}};
};

class LayerV2 final : public trtar_layer {
  struct Destroy {
    void operator()(nv::IPluginV2* plugin) const { plugin->destroy(); }
  };
  using Owned = std::unique_ptr<nv::IPluginV2DynamicExt, Destroy>;

  static Owned own(nv::IPluginV2* plugin) {
    return Owned(static_cast<nv::IPluginV2DynamicExt*>(plugin));
  }

  bool negotiate(nv::IPluginV2DynamicExt& plugin) {
    Shape shape;
    bool agreed = plugin.getNbOutputs() == 1 &&
                  plugin.getOutputDataType(0, &tensors[0].type, 1) == tensors[1].type &&
                  shape.is(plugin.getOutputDimensions(0, &shape.exprs, 1, shape)) &&
                  plugin.supportsFormatCombination(0, tensors, 1, 1) &&
                  plugin.supportsFormatCombination(1, tensors, 1, 1);
    if (agreed) plugin.configurePlugin(&profile[0], 1, &profile[1], 1);
    return agreed && plugin.getWorkspaceSize(&tensors[0], 1, &tensors[1], 1) == 0;
  }

 public:
  ~LayerV2() override {
    if (!plugin_) return;
    plugin_->detachFromContext();
    plugin_->terminate();
  }

  bool load(const trtar_layer_spec& spec) override {
    auto& creator = creator_as<nv::IPluginCreator>(spec.creator);
    auto fields = collection(spec.fields, spec.field_count);
    Owned plugin = own(creator.createPlugin("", &fields));
    if (plugin) plugin = own(plugin->clone());
    if (!plugin || !negotiate(*plugin)) return false;

    std::vector<char> state(plugin->getSerializationSize());
    plugin->serialize(state.data());
    plugin = own(creator.deserializePlugin("", state.data(), state.size()));
    if (!plugin || plugin->initialize() != 0) return false;
    plugin_ = own(plugin->clone());
    if (plugin_) plugin_->attachToContext(nullptr, nullptr, nullptr);
    return plugin_ != nullptr;
  }

  bool reshape() override {
    profile[0].desc = profile[1].desc = tensors[0];
    plugin_->configurePlugin(&profile[0], 1, &profile[1], 1);
    return true;
  }

  bool enqueue(const trtar_io& io) override {
    return plugin_->enqueue(&tensors[0], &tensors[1], &io.input, &io.output, nullptr,
                            static_cast<cudaStream_t>(io.stream)) == 0;
  }

 private:
  Owned plugin_;
};

#if TRTAR_HAS_V3

class LayerV3 final : public trtar_layer {
  using Owned = std::unique_ptr<nv::IPluginV3>;

  static nv::IPluginV3OneRuntime& runtime(nv::IPluginV3& plugin) {
    return static_cast<nv::IPluginV3OneRuntime&>(
        *plugin.getCapabilityInterface(nv::PluginCapabilityType::kRUNTIME));
  }

  bool negotiate(nv::IPluginV3& plugin) {
    auto& build = static_cast<nv::IPluginV3OneBuild&>(
        *plugin.getCapabilityInterface(nv::PluginCapabilityType::kBUILD));
    Shape shape;
    nv::DimsExprs output_shape{};
    nv::DataType output_type = nv::DataType::kBOOL;
    return build.getNbOutputs() == 1 &&
           build.getOutputDataTypes(&output_type, 1, &tensors[0].type, 1) == 0 &&
           output_type == tensors[1].type &&
           build.getOutputShapes(&shape.exprs, 1, nullptr, 0, &output_shape, 1, shape) == 0 &&
           shape.is(output_shape) && build.supportsFormatCombination(0, profile, 1, 1) &&
           build.supportsFormatCombination(1, profile, 1, 1) &&
           build.configurePlugin(&profile[0], 1, &profile[1], 1) == 0 &&
           build.getWorkspaceSize(&profile[0], 1, &profile[1], 1) == 0 && build.getNbTactics() == 0;
  }

  // Copies the serialised fields and destroys the plugin before reloading, as saving an engine
  // does.
  static Owned reload(nv::IPluginCreatorV3One& creator, Owned plugin) {
    const nv::PluginFieldCollection& saved = *runtime(*plugin).getFieldsToSerialize();
    if (saved.nbFields != 1 || saved.fields->type != nv::PluginFieldType::kUNKNOWN) return nullptr;
    std::string name = saved.fields->name;
    std::string bytes(static_cast<const char*>(saved.fields->data), saved.fields->length);
    plugin.reset();
    nv::PluginField field(name.c_str(), bytes.data(), nv::PluginFieldType::kUNKNOWN, bytes.size());
    nv::PluginFieldCollection fields{1, &field};
    return Owned(creator.createPlugin("", &fields, nv::TensorRTPhase::kRUNTIME));
  }

 public:
  bool load(const trtar_layer_spec& spec) override {
    auto& creator = creator_as<nv::IPluginCreatorV3One>(spec.creator);
    auto fields = collection(spec.fields, spec.field_count);
    Owned plugin(creator.createPlugin("", &fields, nv::TensorRTPhase::kBUILD));
    if (plugin) plugin.reset(plugin->clone());
    if (!plugin || !negotiate(*plugin)) return false;
    plugin = reload(creator, std::move(plugin));
    if (plugin) plugin_.reset(runtime(*plugin).attachToContext(nullptr));
    return plugin_ != nullptr;
  }

  bool reshape() override {
    return runtime(*plugin_).setTactic(0) == 0 &&
           runtime(*plugin_).onShapeChange(&tensors[0], 1, &tensors[1], 1) == 0;
  }

  bool enqueue(const trtar_io& io) override {
    return runtime(*plugin_).enqueue(&tensors[0], &tensors[1], &io.input, &io.output, nullptr,
                                     static_cast<cudaStream_t>(io.stream)) == 0;
  }

 private:
  Owned plugin_;
};

#endif

}  // namespace

trtar_layer* trtar_layer_create(const trtar_layer_spec* spec, int32_t interface, int32_t type,
                                int64_t max_elements) try {
  std::unique_ptr<trtar_layer> layer;
  if (interface == 2) layer = std::make_unique<LayerV2>();
#if TRTAR_HAS_V3
  if (interface == 3) layer = std::make_unique<LayerV3>();
#endif
  if (!layer) return nullptr;
  for (int i = 0; i < 2; ++i) {
    layer->tensors[i] = {vector_of(-1), nv::DataType(type), nv::TensorFormat::kLINEAR, 1};
    layer->profile[i].desc = layer->tensors[i];
    layer->profile[i].min = vector_of(0);
    layer->profile[i].max = vector_of(max_elements);
  }
  return layer->load(*spec) ? layer.release() : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool trtar_layer_resize(trtar_layer* layer, int64_t elements) {
  layer->tensors[0].dims = layer->tensors[1].dims = vector_of(elements);
  return layer->reshape();
}

bool trtar_layer_enqueue(trtar_layer* layer, const trtar_io* io) { return layer->enqueue(*io); }

void trtar_layer_destroy(trtar_layer* layer) { delete layer; }
