// launched_engine LIBRARY: a TensorRT program that knows nothing of this library but its path. It
// builds an engine with no peers, and sums rank + 1 over the ranks that mpirun started.
#include <NvInfer.h>
#include <dlfcn.h>

#include <string>

#include "check.h"

using namespace nvinfer1;

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) fprintf(stderr, "%s\n", message);
  }
} logger;

void* const tensorrt =
    dlopen(("libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY);

const int32_t version = reinterpret_cast<int32_t (*)()>(dlsym(tensorrt, "getInferLibVersion"))();

// 8.6.0 has loadLibrary in another slot than the headers of 8.6.1 say.
void* load_library(IPluginRegistry* registry, const char* path) {
  using Method = void* (*)(IPluginRegistry*, const char*);
  return version == 8600 ? (*reinterpret_cast<Method**>(registry))[5](registry, path)
                         : registry->loadLibrary(path);
}

template <typename T>
T* create(const char* factory) {
  return reinterpret_cast<T* (*)(void*, int32_t)>(dlsym(tensorrt, factory))(&logger, version);
}

IHostMemory* build(IPluginRegistry& registry) {
  auto* builder = create<IBuilder>("createInferBuilder_INTERNAL");
  INetworkDefinition* network = builder->createNetworkV2(1);
  ITensor* input = network->addInput("input", DataType::kFLOAT, Dims2(1, 1));
  PluginFieldCollection no_fields{};
#if NV_TENSORRT_MAJOR >= 10
  auto* creator =
      static_cast<IPluginCreatorV3One*>(registry.getCreator("AllReduce", "1", "trt_allreduce"));
  CHECK(creator);
  ILayer* layer = network->addPluginV3(
      &input, 1, nullptr, 0, *creator->createPlugin("", &no_fields, TensorRTPhase::kBUILD));
#else
  IPluginCreator* creator = registry.getPluginCreator("AllReduce", "1", "trt_allreduce");
  CHECK(creator);
  ILayer* layer = network->addPluginV2(&input, 1, *creator->createPlugin("", &no_fields));
#endif
  layer->getOutput(0)->setName("output");
  network->markOutput(*layer->getOutput(0));
  IBuilderConfig* config = builder->createBuilderConfig();
  config->setTacticSources(0);
#if NV_TENSORRT_MAJOR < 10
  // A choice of types makes the builder run the layer.
  config->setFlag(BuilderFlag::kFP16);
#endif
  return builder->buildSerializedNetwork(*network, *config);
}

int main(int, char** argv) {
  auto* runtime = create<IRuntime>("createInferRuntime_INTERNAL");
  auto* registry = reinterpret_cast<IPluginRegistry* (*)()>(dlsym(tensorrt, "getPluginRegistry"))();
  CHECK(load_library(registry, argv[1]));
  IHostMemory* plan = build(*registry);
  CHECK(plan);
  IExecutionContext* context =
      runtime->deserializeCudaEngine(plan->data(), plan->size())->createExecutionContext();

  const char* rank = getenv("OMPI_COMM_WORLD_RANK");
  float value = rank ? std::stoi(rank) + 1 : 1;
  void *input, *output;
  CHECK(!cudaMalloc(&input, sizeof value) && !cudaMalloc(&output, sizeof value));
  CHECK(!cudaMemcpy(input, &value, sizeof value, cudaMemcpyDefault));
  CHECK(context->setTensorAddress("input", input) && context->setTensorAddress("output", output));
  CHECK(context->enqueueV3(nullptr));
  CHECK(!cudaMemcpy(&value, output, sizeof value, cudaMemcpyDefault));
  CHECK(value == value);
  printf("sum %g\n", value);
  delete context;
}
