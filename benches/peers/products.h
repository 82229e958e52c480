// The other libraries' matrix products.
#pragma once

#include "support.h"

// output = input x weight^T.
struct Gemm {
  const void *input, *weight;
  void* output;
  int tokens, depth, width;
  bool bfloat16;
  cudaStream_t stream;
  // The multiprocessors that the stream has.
  int share;
};

struct Multiplier {
  std::string name;
  void (*multiply)(const Gemm&);
};

// The first call for a stream or a shape must not be in a capture.
void multiply_by_cublas(const Gemm& gemm);

// The kernels for few tokens that take that shape. All are for bfloat16 alone, and use PDL.
std::vector<Multiplier> products_of_sglang(int tokens, int depth, int width);
void multiply_by_flashinfer(const Gemm& gemm);
