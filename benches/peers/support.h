// Errors, deadlines, device memory and libraries, for the harness and the contenders alike.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

// No CUDA teardown on the way out: it would wait for kernels that spin for ever.
[[noreturn]] inline void die(const std::string& why) {
  std::fprintf(stderr, "side_by_side: %s\n", why.c_str());
  std::_Exit(2);
}

#define CUDA(call)                                                                            \
  do {                                                                                        \
    if (cudaError_t error = (call)) die(std::string(#call ": ") + cudaGetErrorString(error)); \
  } while (0)

#define EACH_INDEX(i, count) \
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

// The peers' kernels have no deadline, so an alarm ends the process if a scope outlasts this.
class Deadline {
 public:
  // A wait for the GPU takes well under a second. Loading a library from a cold disk takes many.
  static constexpr unsigned kWait = 2, kSetUp = 30;

  explicit Deadline(unsigned seconds) : outer_(alarm(seconds)) {}
  ~Deadline() { alarm(outer_); }

 private:
  const unsigned outer_;
};

// Zeroed device memory that lasts as long as the arena.
class Arena {
 public:
  ~Arena() {
    for (void* memory : owned_) CUDA(cudaFree(memory));
  }

  template <typename T = char>
  T* device_zeros(size_t bytes) {
    CUDA(cudaMalloc(&owned_.emplace_back(), bytes));
    CUDA(cudaMemset(owned_.back(), 0, bytes));
    return static_cast<T*>(owned_.back());
  }

  template <typename T>
  T* device_copy(const std::vector<T>& values) {
    T* memory = device_zeros<T>(values.size() * sizeof(T));
    CUDA(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
    return memory;
  }

 private:
  std::vector<void*> owned_;
};

inline void* find_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) die(dlerror());
  return symbol;
}

// A function of a library that is loaded at first use, so that only its users need it. Passing
// through two macros turns `cublasCreate` into the exported name, `cublasCreate_v2`.
#define QUOTED(name) #name
#define LOADED(library, name) reinterpret_cast<decltype(&name)>(find_symbol(library, QUOTED(name)))

// The driver, cuBLAS and NCCL all give 0 for success.
#define CALL(library, name, ...)                          \
  do {                                                    \
    static const auto function = LOADED(library, name);   \
    if (const int status = function(__VA_ARGS__))         \
      die(#name " gave error " + std::to_string(status)); \
  } while (0)
