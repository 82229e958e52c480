// Builds and runs a chain of plugin layers in the real TensorRT that the headers describe.
#include <NvInfer.h>
#include <dlfcn.h>

#include <cstdio>
#include <string>
#include <vector>

#include "tensorrt/creator.h"

using namespace trtar;

namespace {

constexpr const char* kInput = "input";
constexpr const char* kOutput = "output";

class Logger final : public nv::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "TensorRT: %s\n", message);
  }
};

void* library() {
  static void* const handle =
      dlopen(("libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY);
  return handle;
}

// Does what the headers' createInferBuilder and createInferRuntime do, but through dlsym, since we
// do not link TensorRT.
template <typename T>
std::unique_ptr<T> create(const char* factory_name) {
  static auto* logger = new Logger;
  auto* factory = reinterpret_cast<void* (*)(void*, int32_t)>(dlsym(library(), factory_name));
  return std::unique_ptr<T>(factory ? static_cast<T*>(factory(logger, trtar_engine_open_library()))
                                    : nullptr);
}

#if TRTAR_HAS_V3

constexpr auto kNetworkFlag = nv::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED;
using OwnedPlugin = std::unique_ptr<nv::IPluginV3>;

nv::ILayer* add_layer(nv::INetworkDefinition& network, nv::ITensor* input,
                      const trtar_layer_spec& spec, OwnedPlugin& plugin) {
  auto fields = collection(spec.fields, spec.field_count);
  auto& creator = creator_as<nv::IPluginCreatorV3One>(spec.creator);
  plugin.reset(creator.createPlugin("", &fields, nv::TensorRTPhase::kBUILD));
  return plugin ? network.addPluginV3(&input, 1, nullptr, 0, *plugin) : nullptr;
}

void pin_types(nv::INetworkDefinition&, nv::IBuilderConfig&, nv::DataType) {}

size_t memory_bytes(const nv::ICudaEngine& engine) { return engine.getDeviceMemorySizeV2(); }

nv::IExecutionContext* create_bare_context(nv::ICudaEngine& engine) {
  return engine.createExecutionContext(nv::ExecutionContextAllocationStrategy::kUSER_MANAGED);
}

#else

constexpr auto kNetworkFlag = nv::NetworkDefinitionCreationFlag::kEXPLICIT_BATCH;
using OwnedPlugin = std::unique_ptr<nv::IPluginV2>;

nv::ILayer* add_layer(nv::INetworkDefinition& network, nv::ITensor* input,
                      const trtar_layer_spec& spec, OwnedPlugin& plugin) {
  auto fields = collection(spec.fields, spec.field_count);
  plugin.reset(creator_as<nv::IPluginCreator>(spec.creator).createPlugin("", &fields));
  return plugin ? network.addPluginV2(&input, 1, *plugin) : nullptr;
}

// Given a choice of types, the builder would time each of them for every layer.
void pin_types(nv::INetworkDefinition& network, nv::IBuilderConfig& config, nv::DataType type) {
  if (type == nv::DataType::kHALF) config.setFlag(nv::BuilderFlag::kFP16);
  config.setFlag(nv::BuilderFlag::kOBEY_PRECISION_CONSTRAINTS);
  for (int32_t i = 0; i < network.getNbLayers(); ++i) {
    network.getLayer(i)->setPrecision(type);
    network.getLayer(i)->setOutputType(0, type);
  }
  network.getOutput(0)->setType(type);
}

size_t memory_bytes(const nv::ICudaEngine& engine) { return engine.getDeviceMemorySize(); }

nv::IExecutionContext* create_bare_context(nv::ICudaEngine& engine) {
  return engine.createExecutionContextWithoutDeviceMemory();
}

#endif

}  // namespace

struct trtar_engine {
  std::unique_ptr<nv::IRuntime> runtime;
  std::unique_ptr<nv::ICudaEngine> engine;
  std::unique_ptr<nv::IExecutionContext> context;
};

int32_t trtar_engine_open_library() {
  void* version = library() ? dlsym(library(), "getInferLibVersion") : nullptr;
  return version ? reinterpret_cast<int32_t (*)()>(version)() : 0;
}

bool trtar_engine_build(const trtar_layer_spec* layers, size_t count, int32_t type,
                        int64_t max_elements, trtar_sink sink, void* context) try {
  std::vector<OwnedPlugin> plugins(count);
  auto builder = create<nv::IBuilder>("createInferBuilder_INTERNAL");
  if (!builder) return false;
  std::unique_ptr<nv::INetworkDefinition> network(builder->createNetworkV2(1 << int(kNetworkFlag)));
  std::unique_ptr<nv::IBuilderConfig> config(builder->createBuilderConfig());
  nv::IOptimizationProfile* profile = builder->createOptimizationProfile();
  if (!network || !config || !profile) return false;

  nv::ITensor* tensor = network->addInput(kInput, nv::DataType(type), vector_of(-1));
  for (size_t i = 0; tensor && i < count; ++i) {
    nv::ILayer* layer = add_layer(*network, tensor, layers[i], plugins[i]);
    tensor = layer ? layer->getOutput(0) : nullptr;
  }
  if (!tensor) return false;
  tensor->setName(kOutput);
  network->markOutput(*tensor);
  pin_types(*network, *config, nv::DataType(type));

  profile->setDimensions(kInput, nv::OptProfileSelector::kMIN, vector_of(1));
  profile->setDimensions(kInput, nv::OptProfileSelector::kOPT, vector_of(4096));
  profile->setDimensions(kInput, nv::OptProfileSelector::kMAX, vector_of(max_elements));
  config->addOptimizationProfile(profile);
  config->setTacticSources(0);
  config->setMaxAuxStreams(0);

  std::unique_ptr<nv::IHostMemory> engine(builder->buildSerializedNetwork(*network, *config));
  if (engine) sink(context, {static_cast<const uint8_t*>(engine->data()), engine->size()});
  return engine != nullptr;
} catch (const std::bad_alloc&) {
  return false;
}

trtar_engine* trtar_engine_load(trtar_bytes serialized) try {
  auto loaded = std::make_unique<trtar_engine>();
  loaded->runtime = create<nv::IRuntime>("createInferRuntime_INTERNAL");
  if (!loaded->runtime) return nullptr;
  loaded->engine.reset(loaded->runtime->deserializeCudaEngine(serialized.data, serialized.size));
  return loaded->engine ? loaded.release() : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

size_t trtar_engine_memory_bytes(const trtar_engine* engine) {
  return memory_bytes(*engine->engine);
}

bool trtar_engine_create_context(trtar_engine* engine, void* memory) {
  engine->context.reset(create_bare_context(*engine->engine));
  if (engine->context) engine->context->setDeviceMemory(memory);
  return engine->context != nullptr;
}

bool trtar_engine_resize(trtar_engine* engine, int64_t elements) {
  return engine->context->setInputShape(kInput, vector_of(elements));
}

bool trtar_engine_enqueue(trtar_engine* engine, const trtar_io* io) {
  nv::IExecutionContext& context = *engine->context;
  return context.setInputTensorAddress(kInput, io->input) &&
         context.setTensorAddress(kOutput, io->output) &&
         context.enqueueV3(static_cast<cudaStream_t>(io->stream));
}

void trtar_engine_destroy(trtar_engine* engine) { delete engine; }
