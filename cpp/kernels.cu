// Every kernel, by the name that src/device/kernel.rs asks for. nvcc builds this file for the GPU,
// and the C++ compiler builds it again for the host device.
#include "collectives/oneshot.h"
#include "collectives/ring.h"
#include "collectives/twoshot.h"
#include "device/probe.h"
#include "workloads/chain_step.h"

// A kernel of width W serves up to W ranks, with a packet from each in registers.
#define TRTAR_KERNELS_OF_WIDTH(X, type, T, W)                       \
  X(oneshot_##type##_##W, trtar_call_args, run_call<OneShot<T, W>>) \
  X(twoshot_##type##_##W, trtar_call_args, run_call<TwoShot<T, W>>)

#define TRTAR_KERNELS_OF_TYPE(X, type, T)            \
  TRTAR_KERNELS_OF_WIDTH(X, type, T, 2)              \
  TRTAR_KERNELS_OF_WIDTH(X, type, T, 4)              \
  TRTAR_KERNELS_OF_WIDTH(X, type, T, 8)              \
  X(ring_##type, trtar_call_args, run_call<Ring<T>>) \
  X(chain_step_##type, trtar_step_args, chain_step<T>)

#define TRTAR_KERNELS(X)                       \
  TRTAR_KERNELS_OF_TYPE(X, float16, Float16)   \
  TRTAR_KERNELS_OF_TYPE(X, bfloat16, BFloat16) \
  TRTAR_KERNELS_OF_TYPE(X, float32, Float32)   \
  X(probe, trtar_group, probe)

using namespace trtar;

#ifdef __CUDACC__

#define TRTAR_DEFINE(name, Args, ...)                                                       \
  extern "C" __global__ __launch_bounds__(TRTAR_MAX_LANES, TRTAR_BLOCKS_PER_MULTIPROCESSOR) \
  void trtar_##name(const __grid_constant__ Args args) {                                    \
    __VA_ARGS__(args);                                                                      \
  }
TRTAR_KERNELS(TRTAR_DEFINE)

#else

#include <string_view>

#include "abi/host.h"

trtar_host_kernel trtar_host_find_kernel(const char* wanted) {
#define TRTAR_FIND(name, Args, ...)               \
  if (std::string_view(wanted) == "trtar_" #name) \
    return [](const void* args) { __VA_ARGS__(*static_cast<const Args*>(args)); };
  TRTAR_KERNELS(TRTAR_FIND)
  return nullptr;
}

#endif
