#include <algorithm>
#include <chrono>

#include "link.h"
#include "support.h"

namespace {

constexpr size_t kBytes = size_t{256} << 20;
// Eight such blocks fill PCIe 5.0 x16.
constexpr int kBlocks = 8, kThreads = 512, kBatch = 4;

__global__ void copy(const uint4* from, uint4* to) {
  const size_t stride = kBlocks * kThreads;
  for (size_t at = blockIdx.x * kThreads + threadIdx.x; at < kBytes / sizeof(uint4);
       at += kBatch * stride) {
    uint4 packets[kBatch];
    for (int i = 0; i < kBatch; ++i) packets[i] = from[at + i * stride];
    for (int i = 0; i < kBatch; ++i) to[at + i * stride] = packets[i];
  }
}

template <typename Enqueue>
double best_rate(Enqueue enqueue) {
  double best = 0;
  for (int sample = 0; sample < 5; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    enqueue();
    CUDA(cudaDeviceSynchronize());
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, kBytes / time.count());
  }
  return best;
}

}  // namespace

LinkRates measure_link() {
  uint4 *on_host[2], *on_gpu[2];
  cudaStream_t streams[2];
  for (int i : {0, 1}) {
    CUDA(cudaMallocHost(&on_host[i], kBytes));
    CUDA(cudaMalloc(&on_gpu[i], kBytes));
    CUDA(cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking));
  }
  LinkRates best{0, best_rate([&] { copy<<<kBlocks, kThreads>>>(on_host[0], on_host[1]); })};
  std::fprintf(stderr, "one kernel moves %.0f MB/s each way\n", best.duplex);
  for (bool by_kernel : {true, false}) {
    auto move = [&](const uint4* from, uint4* to, cudaStream_t stream) {
      if (by_kernel) return copy<<<kBlocks, kThreads, 0, stream>>>(from, to);
      CUDA(cudaMemcpyAsync(to, from, kBytes, cudaMemcpyDefault, stream));
    };
    auto read = [&] { move(on_host[0], on_gpu[0], streams[0]); };
    const LinkRates rates{best_rate(read), best_rate([&] {
                            read();
                            move(on_gpu[1], on_host[1], streams[1]);
                          })};
    std::fprintf(stderr, "%s read %.0f MB/s, and move %.0f each way\n",
                 by_kernel ? "kernels" : "copy engines", rates.read, rates.duplex);
    best = {std::max(best.read, rates.read), std::max(best.duplex, rates.duplex)};
  }
  for (int i : {0, 1}) {
    CUDA(cudaFreeHost(on_host[i]));
    CUDA(cudaFree(on_gpu[i]));
    CUDA(cudaStreamDestroy(streams[i]));
  }
  return best;
}
