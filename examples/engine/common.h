// Error handling, files and TensorRT's logger, for build_engine.cpp and run_engine.cpp.
#pragma once

#include <NvInferRuntime.h>
#include <trt_allreduce.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

// The plugins log through TensorRT, so this is also where a layer says why it failed.
struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

inline void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

inline void check(trtar_status status) { require(status == TRTAR_OK, trtar_last_error()); }
inline void check(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot read " + path);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const std::string& path, const void* data, size_t bytes) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(data), bytes).flush();
  require(file.good(), "cannot write " + path);
}

// Runs `body`, and turns an exception into a message and an exit status.
template <typename Body>
int exit_status_of(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
