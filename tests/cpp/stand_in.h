// Stands in for TensorRT, for the one program that includes it: two ranks, their tensors, and
// plugins by their IPluginV3 interfaces.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <array>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "check.h"
#include "trt_allreduce.h"

using namespace nvinfer1;
using Plugin = std::unique_ptr<IPluginV3>;
using Fields = std::vector<PluginField>;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

constexpr int kHidden = 2, kMaxTokens = 128;

// On a GPU, tensors are pinned host memory, so that the same code checks them.
struct Io {
  float* tensor;
  cudaStream_t stream;
} io[2][2];  // by rank and context
int device = TRTAR_DEVICE_HOST;
const char* driver_file = "libcuda.so.1";

template <typename... Args>
void driver(const char* name, Args... args) {
  CHECK(!reinterpret_cast<int (*)(Args...)>(dlsym(dlopen(driver_file, RTLD_LAZY), name))(args...));
}

void open_device(bool gpu) {
  if (gpu) {
    void* context;
    driver("cuInit", 0);
    driver("cuDevicePrimaryCtxRetain", &context, device = 0);
    driver("cuCtxSetCurrent", context);
  }
  static float on_host[2][2][kMaxTokens * kHidden];
  for (int i = 0; i < 4; ++i) {
    Io& tensors = io[i / 2][i % 2] = {on_host[i / 2][i % 2], nullptr};
    if (gpu) driver("cuMemAllocHost_v2", &tensors.tensor, sizeof on_host[0][0]);
    if (gpu) driver("cuStreamCreate", &tensors.stream, /*non-blocking*/ 1);
  }
}

IPluginV3OneRuntime& runtime(const Plugin& plugin) {
  return static_cast<IPluginV3OneRuntime&>(
      *plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

Plugin create(Fields fields, TensorRTPhase phase, const std::string& name = "AllReduce") {
  static int32_t count = 0;
  static auto* creators = getCreators(count);
  PluginFieldCollection given{int32_t(fields.size()), fields.data()};
  for (int32_t i = 0;; ++i) {
    CHECK(i < count);
    auto& creator = static_cast<IPluginCreatorV3One&>(*creators[i]);
    if (name == creator.getPluginName())
      return Plugin(creator.createPlugin("layer", &given, phase));
  }
}

std::string state_of(const Plugin& plugin) {
  const PluginField& state = runtime(plugin).getFieldsToSerialize()->fields[0];
  return {static_cast<const char*>(state.data), size_t(state.length)};
}

Plugin load(const std::string& state, const std::string& name = "AllReduce") {
  return create({{"trtar_state", state.data(), PluginFieldType::kUNKNOWN, int32_t(state.size())}},
                TensorRTPhase::kRUNTIME, name);
}

Plugin built(Fields fields = {}) { return load(state_of(create(fields, TensorRTPhase::kBUILD))); }
Plugin attach(const Plugin& plugin) { return Plugin(runtime(plugin).attachToContext(nullptr)); }

bool enqueue(const Plugin& plugin, const Io& tensors, int64_t tokens) {
  PluginTensorDesc desc{{2, {tokens, kHidden}}, DataType::kFLOAT, TensorFormat::kLINEAR, 1};
  void* pointer = tokens ? tensors.tensor : nullptr;
  return runtime(plugin).enqueue(&desc, &desc, &pointer, &pointer, nullptr, tensors.stream) == 0;
}

void fill(int context) {
  for (int i = 0; i < 2 * kMaxTokens * kHidden; ++i)
    io[i % 2][context].tensor[i / 2] = i + 1000 * context;
}

// Checks that the first `tokens` rows hold sums, and that the rest are untouched.
void check_sum(int rank, int context, int tokens) {
  for (int i = 0; i < kMaxTokens * kHidden; ++i) {
    const float first = 2 * i + 1000 * context;
    CHECK(io[rank][context].tensor[i] == (i < tokens * kHidden ? 2 * first + 1 : first + rank));
  }
}

struct Pair {
  explicit Pair(double seconds = 20) {
    const int devices[] = {device, device};
    trtar_options options{};
    options.struct_size = sizeof options;
    options.timeout_seconds = seconds;
    options.workspace_bytes = 1 << 20;
    options.tuning_table = "";
    CHECK(trtar_comm_create_all(comms, devices, 2, &options) == TRTAR_OK);
  }
  ~Pair() {
    for (trtar_comm* comm : comms) trtar_comm_destroy(comm);
  }

  // Attaches a copy of the plugin for each rank. A communicator is bound to a thread, so each rank
  // does this on its own.
  std::array<Plugin, 2> attach_all(const Plugin& plugin, const char* group = nullptr) {
    std::array<Plugin, 2> layers;
    for (int rank : {0, 1}) {
      std::thread([&] {
        CHECK(trtar_comm_bind(comms[rank], group) == TRTAR_OK);
        layers[rank] = attach(plugin);
      }).join();
    }
    return layers;
  }

  void check(const std::array<Plugin, 2>& layers, int tokens) {
    fill(0);
    for (int rank : {0, 1}) CHECK(enqueue(layers[rank], io[rank][0], tokens));
    for (int rank : {0, 1})
      CHECK(trtar_comm_synchronize(comms[rank], io[rank][0].stream) == TRTAR_OK);
    for (int rank : {0, 1}) check_sum(rank, 0, tokens);
  }

  trtar_comm* comms[2];
};
