// launched_engine LIBRARY [for-eight | branches | branches-in-order]: a TensorRT program that knows
// nothing of this library but its path. It builds an engine with no peers, and sums rank + 1 over
// the ranks that mpirun started.
#include <NvInfer.h>
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <vector>

#include "check.h"

using namespace nvinfer1;

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) fprintf(stderr, "%s\n", message);
    if (severity > Severity::kERROR) return;
    ++errors;
    for (auto* cause : {"ran two calls at once", "ranks disagree on the tag", "aborted the group"})
      calls_collided |= std::strstr(message, cause) != nullptr;
  }
  int errors = 0;
  // Whether an error is one that two calls on unordered streams cause, here or on the peer.
  bool calls_collided = false;
} logger;

void* const tensorrt =
    dlopen(("libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY);

const int32_t version = reinterpret_cast<int32_t (*)()>(dlsym(tensorrt, "getInferLibVersion"))();

// TensorRT 8.6.0 has loadLibrary in a different vtable slot from the one in the headers of 8.6.1.
void* load_library(IPluginRegistry* registry, const char* path) {
  using Method = void* (*)(IPluginRegistry*, const char*);
  return version == 8600 ? (*reinterpret_cast<Method**>(registry))[5](registry, path)
                         : registry->loadLibrary(path);
}

template <typename T>
T* create(const char* factory) {
  return reinterpret_cast<T* (*)(void*, int32_t)>(dlsym(tensorrt, factory))(&logger, version);
}

void add_layer(IPluginRegistry& registry, INetworkDefinition& network, const char* name, int tag,
               bool for_eight) {
  ITensor* input =
      network.addInput((std::string(name) + " input").c_str(), DataType::kFLOAT, Dims2(1, 1));
  const int eight = 8;
  const PluginField given[] = {{"tag", &tag, PluginFieldType::kINT32, 1},
                               {"world_size", &eight, PluginFieldType::kINT32, 1}};
  const PluginFieldCollection fields{1 + for_eight, given};
#if NV_TENSORRT_MAJOR >= 10
  auto* creator =
      static_cast<IPluginCreatorV3One*>(registry.getCreator("AllReduce", "1", "trt_allreduce"));
  CHECK(creator);
  ILayer* layer = network.addPluginV3(&input, 1, nullptr, 0,
                                      *creator->createPlugin(name, &fields, TensorRTPhase::kBUILD));
#else
  IPluginCreator* creator = registry.getPluginCreator("AllReduce", "1", "trt_allreduce");
  CHECK(creator);
  ILayer* layer = network.addPluginV2(&input, 1, *creator->createPlugin(name, &fields));
#endif
  layer->getOutput(0)->setName(name);
  network.markOutput(*layer->getOutput(0));
}

IHostMemory* build(IPluginRegistry& registry, const std::vector<const char*>& branches,
                   bool for_eight, int aux_streams) {
  auto* builder = create<IBuilder>("createInferBuilder_INTERNAL");
  INetworkDefinition* network = builder->createNetworkV2(1);
  for (size_t i = 0; i < branches.size(); ++i)
    add_layer(registry, *network, branches[i], i, for_eight);
  IBuilderConfig* config = builder->createBuilderConfig();
  config->setMaxAuxStreams(aux_streams);
  config->setTacticSources(0);
#if NV_TENSORRT_MAJOR < 10
  // With two types to choose from, the builder runs the layer to time it.
  config->setFlag(BuilderFlag::kFP16);
#endif
  return builder->buildSerializedNetwork(*network, *config);
}

int main(int argc, char** argv) {
  const std::string variant = argc > 2 ? argv[2] : "";
  std::vector<const char*> branches{"left", "right"};
  const bool unordered = variant == "branches";
  branches.resize(unordered || variant == "branches-in-order" ? 2 : 1);
  auto* runtime = create<IRuntime>("createInferRuntime_INTERNAL");
  auto* registry = reinterpret_cast<IPluginRegistry* (*)()>(dlsym(tensorrt, "getPluginRegistry"))();
  CHECK(load_library(registry, argv[1]));
  IHostMemory* plan = build(*registry, branches, variant == "for-eight", unordered ? 1 : 0);
  CHECK(plan && !logger.errors);
  puts("built");
  ICudaEngine* engine = runtime->deserializeCudaEngine(plan->data(), plan->size());
  IExecutionContext* context = engine->createExecutionContext();

  // An input and an output for each branch, 256 bytes apart.
  const char* rank = getenv("OMPI_COMM_WORLD_RANK");
  const float own = rank ? std::stoi(rank) + 1 : 1;
  float values[4][64] = {{own}, {}, {10 * own}}, (*tensors)[64];
  CHECK(!cudaMalloc(reinterpret_cast<void**>(&tensors), sizeof values) &&
        !cudaMemcpy(tensors, values, sizeof values, cudaMemcpyDefault));
  for (size_t i = 0; i < branches.size(); ++i) {
    CHECK(context->setTensorAddress((std::string(branches[i]) + " input").c_str(), tensors[2 * i]));
    CHECK(context->setTensorAddress(branches[i], tensors[2 * i + 1]));
  }
  cudaStream_t stream;
  CHECK(!cudaStreamCreate(&stream));
  const bool enqueued = context->enqueueV3(stream);
  CHECK(!cudaDeviceSynchronize() && !cudaMemcpy(values, tensors, sizeof values, cudaMemcpyDefault));
  // Deleting these destroys the communicator, which logs any failure not yet reported.
  delete context;
  delete engine;
  if (unordered && logger.calls_collided) return puts("branches: an error"), 0;
  CHECK(enqueued && !logger.errors);
  if (branches.size() == 2) {
    CHECK(values[1][0] == 3 && values[3][0] == 30);
    puts("branches: the sums");
  } else {
    printf("sum %g\n", values[1][0]);
  }
}
