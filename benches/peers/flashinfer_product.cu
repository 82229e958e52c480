// Launches FlashInfer's tinygemm2 through its own launcher.
#include "products.h"
#include "tinygemm2.cu"

// The harness does not link the driver.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t axes,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const auto encode = LOADED("libcuda.so.1", cuTensorMapEncodeTiled);
  return encode(map, type, axes, address, shape, strides, box, steps, interleave, swizzle,
                promotion, fill);
}

void multiply_by_flashinfer(const Gemm& gemm) {
  auto values = [](const void* tensor) {
    return static_cast<__nv_bfloat16*>(const_cast<void*>(tensor));
  };
  flashinfer::tinygemm2::launch_tinygemm2<false>(
      values(gemm.input), values(gemm.weight), values(gemm.output), nullptr, gemm.tokens,
      gemm.width, gemm.depth, gemm.stream, /*use_pdl=*/true);
}
