// Takes the library's IPluginV3 through its life as TensorRT would, on the host device.
#include <NvInferRuntime.h>

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "check.h"
#include "trt_allreduce.h"

using namespace nvinfer1;
using Plugin = std::unique_ptr<IPluginV3>;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

IPluginV3OneRuntime& runtime(const Plugin& plugin) {
  return static_cast<IPluginV3OneRuntime&>(
      *plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// Built, serialised, loaded and attached. Every earlier instance is gone by the end.
Plugin attached(std::vector<PluginField> fields = {}) {
  int32_t count = 0;
  auto& creator = static_cast<IPluginCreatorV3One&>(*getCreators(count)[0]);
  PluginFieldCollection given{int32_t(fields.size()), fields.data()};
  Plugin built(creator.createPlugin("layer", &given, TensorRTPhase::kBUILD));
  Plugin loaded(creator.createPlugin("layer", runtime(built).getFieldsToSerialize(),
                                     TensorRTPhase::kRUNTIME));
  return Plugin(runtime(loaded).attachToContext(nullptr));
}

bool enqueue(const Plugin& plugin, float* tensor, int64_t tokens) {
  PluginTensorDesc desc{{2, {tokens, 2}}, DataType::kFLOAT, TensorFormat::kLINEAR, 1};
  void* pointer = tokens ? tensor : nullptr;
  return runtime(plugin).enqueue(&desc, &desc, &pointer, &pointer, nullptr, nullptr) == 0;
}

void bound() {
  float tensors[2][4] = {{1, 2, 3, 4}, {10, 20, 30, 40}};
  CHECK(!enqueue(attached(), tensors[0], 2));

  trtar_comm* comms[2];
  const int devices[] = {TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST};
  CHECK(trtar_comm_create_all(comms, devices, 2, nullptr) == TRTAR_OK);
  Plugin layers[2];
  for (int rank : {0, 1}) {
    std::thread([&] {
      CHECK(trtar_comm_bind(comms[rank], nullptr) == TRTAR_OK);
      layers[rank] = attached();
    }).join();
  }
  CHECK(!enqueue(attached(), tensors[0], 2));

  // The layers keep their communicators, and the last to go waits for the calls.
  for (trtar_comm* comm : comms) trtar_comm_destroy(comm);
  for (int64_t tokens : {2, 0, 0, 1}) {
    for (int rank : {0, 1}) CHECK(enqueue(layers[rank], tensors[rank], tokens));
  }
  for (Plugin& layer : layers) layer.reset();
  for (float* tensor : tensors) CHECK(tensor[0] == 22 && tensor[1] == 44 && tensor[3] == 44);
}

void wrong_world_size() {
  trtar_comm* comm;
  const int device = TRTAR_DEVICE_HOST, four = 4;
  float tensor[2] = {};
  CHECK(trtar_comm_create_all(&comm, &device, 1, nullptr) == TRTAR_OK);
  CHECK(trtar_comm_bind(comm, "tp") == TRTAR_OK);
  CHECK(!enqueue(attached({{"world_size", &four, PluginFieldType::kINT32, 1}}), tensor, 1));
  CHECK(trtar_comm_status(comm) == TRTAR_ABORTED);
  trtar_comm_destroy(comm);
}

void launched() {
  float tensor[2] = {1, 1};
  {
    Plugin first = attached(), second = attached();
    CHECK(enqueue(second, tensor, 1));
  }
  printf("sum %g\n", tensor[1]);
}

int main(int, char** argv) {
  std::string(argv[1]) == "bound" ? (bound(), wrong_world_size()) : launched();
}
