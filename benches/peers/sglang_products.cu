// Launches SGLang's products for few tokens through their own launchers. Upstream compiles each for
// a shape, with a schedule that its Python works out, so the layers' shapes are listed here.
#include <tvm/ffi/extra/c_env_api.h>

#include "gemm/dsv3_fused_a_gemm.cuh"
#include "gemm/tiny_gemm/mma.cuh"
#include "gemm/tiny_gemm/simt.cuh"
#include "products.h"
// Last, as its `using namespace device` makes names in the headers above ambiguous.
#include "gemm/hopper_bf16_gemv.cuh"

namespace {

using namespace sglang;

// With `kTransposed`, the launcher takes the weight as the view of its transpose.
template <typename Kernel, bool kTransposed = false>
void multiply(const Gemm& gemm) {
  int64_t shapes[][2] = {
      {gemm.tokens, gemm.depth}, {gemm.width, gemm.depth}, {gemm.tokens, gemm.width}};
  int64_t strides[][2] = {{gemm.depth, 1}, {gemm.depth, 1}, {gemm.width, 1}};
  if (kTransposed) std::swap(shapes[1][0], shapes[1][1]), std::swap(strides[1][0], strides[1][1]);
  const void* data[] = {gemm.input, gemm.weight, gemm.output};
  DLTensor tensors[3];
  for (int i = 0; i < 3; ++i)
    tensors[i] = {
        const_cast<void*>(data[i]), {kDLCUDA, 0}, 2, {kDLBfloat, 16, 1}, shapes[i], strides[i], 0};
  TVMFFIEnvSetStream(kDLCUDA, 0, gemm.stream, nullptr);
  Kernel::run(&tensors[0], &tensors[1], &tensors[2]);
}

template <int kDepth, int kWidth>
void add_products(int tokens, int depth, int width, std::vector<Multiplier>& to) {
  if (depth != kDepth || width != kWidth) return;
  if constexpr (kDepth % 512 == 0) {
    using Gemv = HopperBf16GemvKernel<kWidth, kDepth, kWidth >= 8192 ? 2 : 1, 2, 8, true>;
    if (tokens == 1) to.push_back({"hopper_bf16_gemv", multiply<Gemv>});
  }
  if constexpr (kDepth % 256 == 0) {
    if (tokens <= 16)
      to.push_back(
          {"dsv3_fused_a_gemm", multiply<DSV3FusedAGemmKernel<kDepth, kWidth, true>, true>});
  }
  // Two chunks of 64 elements for each warp, or else an even split. A rank's multiprocessors are
  // too few for these widths to be split over clusters.
  constexpr int kChunks = kDepth / 64, kWarps = kChunks <= 32  ? kChunks / 2
                                                : kChunks % 16 ? 14
                                                               : 16;
  to.push_back({"tiny_gemm", multiply<TinyMMAKernel<kWidth, kDepth, bf16_t, kWarps, 1, 4, true>>});
  // Upstream takes this form for one token, and at the least depth for eight.
  constexpr int kLanes = kDepth / 16, kMost = kDepth == 128 ? 8 : 1;
  constexpr int kRows = kLanes <= 32 ? 32 : std::min<int>(std::bit_floor(kLanes / 16u), 16);
  if constexpr (kLanes <= 32 || kLanes % 32 == 0) {
    using Simt = TinySIMTKernel<kWidth, kDepth, bf16_t, bf16_t, kRows, kMost,
                                kLanes <= 32 ? 1 : kRows, true>;
    if (tokens <= kMost) to.push_back({"tiny_gemm_simt", multiply<Simt>});
  }
}

template <int... kDepths, int... kWidths>
std::vector<Multiplier> products_of(std::integer_sequence<int, kDepths...>,
                                    std::integer_sequence<int, kWidths...>, int tokens, int depth,
                                    int width) {
  std::vector<Multiplier> found;
  (add_products<kDepths, 4096>(tokens, depth, width, found), ...);
  (add_products<4096, kWidths>(tokens, depth, width, found), ...);
  return found;
}

}  // namespace

std::vector<Multiplier> products_of_sglang(int tokens, int depth, int width) {
  return products_of(
      std::integer_sequence<int, 128, 256, 512, 1024, 1792, 2048, 3584, 4096, 7168>{},
      std::integer_sequence<int, 512, 1024, 2048, 8192>{}, tokens, depth, width);
}
