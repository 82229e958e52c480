#include <cublas_v2.h>

#include <map>

#include "products.h"

namespace {

constexpr char kCublas[] = "libcublas.so.13";
// What cuBLAS's manual advises for Hopper.
constexpr size_t kWorkspaceBytes = 32 << 20;

// The header overloads this name, so its type has to be spelled out.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

cublasHandle_t handle_for(const Gemm& gemm) {
  static std::map<cudaStream_t, cublasHandle_t> handles;
  cublasHandle_t& handle = handles[gemm.stream];
  if (handle) return handle;
  void* workspace;
  CUDA(cudaMalloc(&workspace, kWorkspaceBytes));
  CALL(kCublas, cublasCreate, &handle);
  CALL(kCublas, cublasSetStream, handle, gemm.stream);
  CALL(kCublas, cublasSetWorkspace, handle, workspace, kWorkspaceBytes);
  CALL(kCublas, cublasSetSmCountTarget, handle, gemm.share);
  return handle;
}

}  // namespace

void multiply_by_cublas(const Gemm& gemm) {
  static const auto multiply = reinterpret_cast<GemmEx*>(find_symbol(kCublas, "cublasGemmEx"));
  const float one = 1, zero = 0;
  const cudaDataType type = gemm.bfloat16 ? CUDA_R_16BF : CUDA_R_16F;
  const cublasStatus_t status =
      multiply(handle_for(gemm), CUBLAS_OP_T, CUBLAS_OP_N, gemm.width, gemm.tokens, gemm.depth,
               &one, gemm.weight, type, gemm.depth, gemm.input, type, gemm.depth, &zero,
               gemm.output, type, gemm.width, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  if (status) die("cublasGemmEx gave error " + std::to_string(status));
}
