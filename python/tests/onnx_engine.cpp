// A TensorRT program that knows nothing of this library but its path.
//
//   onnx_engine LIBRARY build MODEL PLAN
//   onnx_engine LIBRARY run PLAN INPUT OUTPUT    raw bytes of "x" and "y", which are of one size
#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <dlfcn.h>

#include <fstream>
#include <iterator>
#include <string>

#include "../../tests/cpp/check.h"

using namespace nvinfer1;

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) fprintf(stderr, "%s\n", message);
    errors += severity <= Severity::kERROR;
  }
  int errors = 0;
} logger;

void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_LAZY);
  if (!library) fprintf(stderr, "%s\n", dlerror());
  CHECK(library);
  return library;
}

template <typename Function>
Function* entry_point(const std::string& stem, const char* name) {
  void* found = dlsym(open_library(stem + ".so." + std::to_string(NV_TENSORRT_MAJOR)), name);
  CHECK(found);
  return reinterpret_cast<Function*>(found);
}

// With the library's own version, so that the headers of 8.6.1 serve 8.6.0.
template <typename T>
T* create(const char* factory) {
  const int32_t version = entry_point<int32_t()>("libnvinfer", "getInferLibVersion")();
  T* created = entry_point<T*(ILogger*, int32_t)>("libnvinfer", factory)(&logger, version);
  CHECK(created);
  return created;
}

std::string read_file(const char* path) {
  std::ifstream file(path, std::ios::binary);
  CHECK(file);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const char* path, const void* data, size_t size) {
  CHECK(std::ofstream(path, std::ios::binary).write(static_cast<const char*>(data), size).flush());
}

void build(const char* model, const char* plan_path) {
  auto* create_parser = entry_point<nvonnxparser::IParser*(INetworkDefinition*, ILogger*, int)>(
      "libnvonnxparser", "createNvOnnxParser_INTERNAL");
  auto* builder = create<IBuilder>("createInferBuilder_INTERNAL");
  // Bit 0 is the explicit batch that 8.6's parser needs.
  INetworkDefinition* network = builder->createNetworkV2(NV_TENSORRT_MAJOR < 10);
  nvonnxparser::IParser* parser = create_parser(network, &logger, NV_ONNX_PARSER_VERSION);
  CHECK(parser && parser->parseFromFile(model, static_cast<int>(ILogger::Severity::kWARNING)));
  IBuilderConfig* config = builder->createBuilderConfig();
  config->setMaxAuxStreams(0);
  config->setTacticSources(0);
  config->clearFlag(BuilderFlag::kTF32);
  IHostMemory* plan = builder->buildSerializedNetwork(*network, *config);
  CHECK(plan && !logger.errors);
  write_file(plan_path, plan->data(), plan->size());
}

void run(const char* plan_path, const char* input, const char* output) {
  const std::string plan = read_file(plan_path);
  std::string tensor = read_file(input);
  auto* runtime = create<IRuntime>("createInferRuntime_INTERNAL");
  ICudaEngine* engine = runtime->deserializeCudaEngine(plan.data(), plan.size());
  CHECK(engine);
  IExecutionContext* context = engine->createExecutionContext();
  CHECK(context);
  void *x, *y;
  cudaStream_t stream;
  CHECK(!cudaMalloc(&x, tensor.size()) && !cudaMalloc(&y, tensor.size()));
  CHECK(!cudaMemcpy(x, tensor.data(), tensor.size(), cudaMemcpyDefault));
  CHECK(context->setTensorAddress("x", x) && context->setTensorAddress("y", y));
  CHECK(!cudaStreamCreate(&stream) && context->enqueueV3(stream) && !cudaDeviceSynchronize());
  CHECK(!cudaMemcpy(tensor.data(), y, tensor.size(), cudaMemcpyDefault));
  // The communicator ends with these, and logs any failure that nobody has seen.
  delete context;
  delete engine;
  CHECK(!logger.errors);
  write_file(output, tensor.data(), tensor.size());
}

int main(int argc, char** argv) {
  const std::string verb = argc > 2 ? argv[2] : "";
  CHECK((verb == "build" && argc == 5) || (verb == "run" && argc == 6));
  open_library("libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR));
  open_library(argv[1]);
  verb == "build" ? build(argv[3], argv[4]) : run(argv[3], argv[4], argv[5]);
}
