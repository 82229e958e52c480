// Launches FlashInfer's ports of TensorRT-LLM's and vLLM's kernels with upstream's geometry, adding
// in float32. Algorithms: oneshot and twoshot.
#include <algorithm>

#include "contender.h"
#include "flashinfer/comm/vllm_custom_all_reduce.cuh"
// This one needs what the one above includes.
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"
#include "norm.h"

namespace {

namespace trt = flashinfer::trtllm_allreduce_fusion;

__global__ void fill_words(uint32_t* to, size_t count, uint32_t word) {
  EACH_INDEX(i, count) to[i] = word;
}

__global__ void copy_vectors(uint4* to, const uint4* from, size_t count) {
  EACH_INDEX(i, count) to[i] = from[i];
}

template <int kRanks>
class TensorRtLlm final : public Contender {
 public:
  explicit TensorRtLlm(const Setup& setup)
      : Contender(setup), two_shot_(setup.algorithm == "twoshot") {
    allocate_tensors();
    const size_t lamport_bytes = kRanks * setup.max_bytes;
    std::vector<void*> table(3 * kRanks + 1);
    for (int rank = 0; rank < kRanks; ++rank) {
      auto* lamport = device_zeros<uint32_t>(3 * lamport_bytes);
      fill_words<<<528, 256>>>(lamport, 3 * lamport_bytes / 4, 0x80000000);
      table[rank] = device_zeros(2 * setup.max_bytes);
      table[kRanks + rank] = device_zeros(8 * trt::details::kBarrierFlagCount * sizeof(int));
      table[2 * kRanks + rank] = lamport;
    }
    for (void**& own : tables_) {
      table.back() = device_copy(std::vector<int>{0, 0, 0, int(lamport_bytes), 0});
      own = device_copy(table);
    }
    using Pattern = trt::AllReduceFusionPattern;
    kernel_ = norms() ? kernel_of<Pattern::kARResidualRMSNorm>() : kernel_of<Pattern::kAllReduce>();
    if (bfloat16()) {
      kernel_ = norms() ? kernel_of<Pattern::kARResidualRMSNorm, nv_bfloat16>()
                        : kernel_of<Pattern::kAllReduce, nv_bfloat16>();
    }
    if (quantises()) kernel_ = kernel_of<Pattern::kARResidualRMSNormFP8Quant>();
    scale_ = device_copy(std::vector{kOutScale});
  }

 private:
  int plan() override {
    cudaFuncAttributes limits;
    CUDA(cudaFuncGetAttributes(&limits, kernel_));
    int clusters = two_shot_ ? (tokens() + kRanks - 1) / kRanks : tokens();
    cluster_ = 4, block_ = kHidden / 8 / cluster_;
    while (clusters * cluster_ > share() && cluster_ > 1 &&
           block_ <= limits.maxThreadsPerBlock / 2) {
      block_ *= 2, cluster_ /= 2;
    }
    clusters = std::min(clusters, share() / cluster_);
    grid_ = clusters * cluster_;
    // With an early trigger, a rank holds two grids while it waits for its peers.
    const int grids = kRanks * (setup_.mode == 2 ? 2 : 1);
    grid_ = std::min(clusters, resident_clusters() / grids) * cluster_;
    return grid_ > 0;
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    // Its layout is the same for either type.
    trt::AllReduceFusionParams<half> params{};
    params.nranks = kRanks, params.rank = rank, params.workspace = tables_[rank];
    params.size = bytes_ / 2, params.hidden_dim = kHidden;
    params.allreduce_in = tensor(rank, from),
    params.allreduce_out = params.norm_out = tensor(rank, to);
    params.residual_in = residual(rank), params.residual_out = new_residual(rank);
    params.rms_gamma = weight(rank), params.rms_eps = kEps;
    params.quant_out = quantised(rank), params.scale_factor = scale_;
    const int each = tokens() / kRanks, rest = tokens() % kRanks;
    int first_token[kRanks], token_count[kRanks];
    for (int r = 0; r < kRanks; ++r)
      first_token[r] = r * each + std::min(r, rest), token_count[r] = each + (r < rest);
    void* args[] = {&params, first_token, token_count};
    launch(kernel_, args, stream);
  }

  template <trt::AllReduceFusionPattern kPattern, typename T = half>
  const void* kernel_of() const {
    if (two_shot_)
      return (const void*)trt::allreduce_fusion_kernel_twoshot_sync<kPattern, T, kRanks, true>;
    return setup_.mode == 2
               ? (const void*)
                     trt::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, kRanks, true, false>
               : (const void*)
                     trt::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, kRanks, true, true>;
  }

  int resident_clusters() const {
    int fitting;
    if (cluster_ == 1) {
      CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&fitting, kernel_, block_, 0));
      return fitting * share() * kRanks;
    }
    cudaLaunchAttribute attributes[2]{};
    cudaLaunchConfig_t launch = config(attributes, nullptr, false);
    CUDA(cudaOccupancyMaxActiveClusters(&fitting, kernel_, &launch));
    return fitting;
  }

  const bool two_shot_;
  float* scale_;
  const void* kernel_;
  void** tables_[kRanks];
};

// Its kernels read registered input, so a call on any buffer first copies into one.
template <int kRanks>
class Vllm final : public Contender {
 public:
  explicit Vllm(const Setup& setup) : Contender(setup) {
    allocate_tensors();
    vllm::RankData registered{};
    for (int rank = 0; rank < kRanks; ++rank) {
      registered.ptrs[rank] = staged_[rank] = device_zeros<uint4>(setup.max_bytes);
      signals_.signals[rank] = device_zeros<vllm::Signal>(sizeof(vllm::Signal) + setup.max_bytes);
    }
    registered_ = device_copy(std::vector{registered});
    kernel_ = setup.algorithm == "twoshot"
                  ? (const void*)vllm::cross_device_reduce_2stage<half, kRanks>
                  : (const void*)vllm::cross_device_reduce_1stage<half, kRanks>;
  }

 private:
  int plan() override {
    block_ = 512;
    grid_ = std::min({vllm::kMaxBlocks, share(), blocks_to_cover()});
    return 1;
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    int vectors = bytes_ / 16;
    copy_vectors<<<std::min(blocks_to_cover(), 4 * share()), block_, 0, stream>>>(
        staged_[rank], static_cast<uint4*>(tensor(rank, from)), vectors);
    void* args[] = {&registered_,        &signals_, &signals_.signals[rank],
                    &tensors_[rank][to], &rank,     &vectors};
    launch(kernel_, args, stream);
  }

  int blocks_to_cover() const { return (bytes_ / 16 + block_ - 1) / block_; }

  const void* kernel_;
  uint4* staged_[kRanks];
  vllm::RankData* registered_;
  vllm::RankSignals signals_{};
};

}  // namespace

std::unique_ptr<Contender> make_tensorrt_llm(const Setup& setup) {
  return for_ranks<TensorRtLlm>(setup);
}
std::unique_ptr<Contender> make_vllm(const Setup& setup) { return for_ranks<Vllm>(setup); }
