// build_engine MODEL ENGINE: builds one rank's TensorRT engine from that rank's ONNX model.
//
// It needs one GPU, and no peers or communicator. docs/tutorial.md says how to compile and run it.
#include <NvInfer.h>
#include <NvOnnxParser.h>

#include <memory>

#include "common.h"

using namespace nvinfer1;

// Ranks build their engines apart, and must end up with the same type for each collective.
// A strongly typed network keeps the model's types. TensorRT 8.6 has no such network, but keeps to
// float32 unless a builder flag allows another type. In TensorRT 11 every network is strongly
// typed.
#if NV_TENSORRT_MAJOR < 10
constexpr uint32_t kNetworkFlags = 1u << int(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH);
#elif NV_TENSORRT_MAJOR == 10
constexpr uint32_t kNetworkFlags = 1u << int(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
#else
constexpr uint32_t kNetworkFlags = 0;
#endif

void build(const char* model_path, const char* engine_path) {
  static Logger logger;
  // The parser looks up each node that it does not know in TensorRT's plugin registry.
  check(trtar_register_plugins());

  // This is createInferBuilder(logger), but with the library's version in place of the headers',
  // so that the headers of 8.6.1 serve the 8.6.0 library that PyPI has.
  std::unique_ptr<IBuilder> builder(
      static_cast<IBuilder*>(createInferBuilder_INTERNAL(&logger, getInferLibVersion())));
  require(builder != nullptr, "TensorRT made no builder");
  std::unique_ptr<INetworkDefinition> network(builder->createNetworkV2(kNetworkFlags));
  require(network != nullptr, "TensorRT made no network");
  // It is never deleted. The header of 8.6 EA puts its destructor in another slot of the vtable
  // than the library on PyPI does, so that would crash.
  nvonnxparser::IParser* parser = nvonnxparser::createParser(*network, logger);
  require(parser && parser->parseFromFile(model_path, int(ILogger::Severity::kWARNING)),
          std::string("cannot parse ") + model_path);

  std::unique_ptr<IBuilderConfig> config(builder->createBuilderConfig());
  // A communicator runs one call at a time, and with auxiliary streams TensorRT may start two.
  config->setMaxAuxStreams(0);
#if NV_TENSORRT_MAJOR < 10
  // With its default tactics, 8.6 would need all of cuDNN and cuBLAS.
  config->setTacticSources(0);
#endif
  std::unique_ptr<IHostMemory> engine(builder->buildSerializedNetwork(*network, *config));
  require(engine != nullptr, "TensorRT built no engine");
  write_file(engine_path, engine->data(), engine->size());
}

int main(int argc, char** argv) {
  return exit_status_of([&] {
    require(argc == 3, "usage: build_engine MODEL ENGINE");
    build(argv[1], argv[2]);
  });
}
