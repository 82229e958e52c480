// What the harness asks of each collective. Ranks are streams of one GPU.
#pragma once

#include <memory>

#include "support.h"

constexpr int kMaxRanks = 8;
// A token's elements. TensorRT-LLM's kernels work token by token.
constexpr int kHidden = 4096;
// The only width that FlashInfer's two-rank norm has.
constexpr int kWideHidden = 6144;
// Each rank has this many tensors: the input, and two that a chain goes back and forth between.
constexpr int kTensors = 3;

// The norms add the residual to the sum and apply RMSNorm, or LayerNorm with a shift of zeros. All
// has the set-up's type, but for the FP8 norm's output.
enum class Operation {
  kAllReduce,
  kNorm,
  kLayerNorm,
  kFp8Norm,
  kWideNorm,
  kAllGather,
  kReduceScatter,
  kAllToAll
};

struct Setup {
  std::vector<cudaStream_t> streams;
  // A rank's multiprocessors. Upstream's grids are sized for a whole GPU, and here for these, so
  // that all ranks are resident.
  int share;
  size_t max_bytes;
  Operation operation;
  std::string algorithm;
  // For PDL, 0 is off, 1 triggers at the kernel's end, and 2 triggers early. NCCL's is its grid.
  int mode;
  bool bfloat16;
};

// One rank's part of a layer, from one of its tensors to another. With `up`, that is an MLP with
// its norm and its residual. Without, it is only the product of `between` and `down`, and its sum.
struct LayerCall {
  int from, to;
  // The rows of `up` are the weight's, and then the gate's.
  const void *up, *down;
  void* between;
  int depth;
};

class Contender : protected Arena {
 public:
  explicit Contender(const Setup& setup) : setup_(setup) {}
  virtual ~Contender() = default;

  // Readies calls whose larger tensor has this size, and gives the number of tactics for them.
  // That is 1 unless upstream has an autotuner, and 0 if the ranks could not all be resident.
  int resize(size_t bytes) {
    bytes_ = bytes;
    return plan();
  }
  virtual void choose(int tactic) {}

  // One call on every rank, from one of its tensors to another.
  virtual void enqueue_all(int from, int to) {
    for (int rank = 0; rank < ranks(); ++rank) enqueue(rank, from, to, stream(rank));
  }
  // If so, it computes a layer's products too, and takes that whole in place of a collective.
  virtual bool multiplies() const { return false; }
  virtual void enqueue_layer(int rank, const LayerCall& layer) {}
  // If so, every call is on tensor 1.
  virtual bool in_place() const { return false; }
  virtual void check_status() const {}

  int ranks() const { return setup_.streams.size(); }
  cudaStream_t stream(int rank) const { return setup_.streams[rank]; }
  int share() const { return setup_.share; }
  Operation operation() const { return setup_.operation; }
  bool bfloat16() const { return setup_.bfloat16; }
  bool is_wide() const { return operation() == Operation::kWideNorm; }
  bool centers() const { return operation() == Operation::kLayerNorm; }
  bool quantises() const { return operation() == Operation::kFp8Norm; }
  bool norms() const {
    return operation() == Operation::kNorm || centers() || quantises() || is_wide();
  }
  bool exchanges() const { return operation() != Operation::kAllReduce && !norms(); }

  size_t bytes() const { return bytes_; }
  size_t count() const { return bytes_ / 2; }
  size_t shard() const { return count() / ranks(); }
  int hidden() const { return is_wide() ? kWideHidden : kHidden; }
  int tokens() const { return count() / hidden(); }

  void* tensor(int rank, int index) const { return tensors_[rank][index]; }
  // Every call reads the same residual. One that gathered the sums of many would overflow.
  void* residual(int rank) const { return residuals_[rank]; }
  void* new_residual(int rank) const { return new_residuals_[rank]; }
  void* weight(int rank) const { return weights_[rank]; }
  // The FP8 norm writes here and not to its output tensor, from which the next input is made.
  void* quantised(int rank) const { return quantised_[rank]; }

 protected:
  virtual int plan() = 0;
  virtual void enqueue(int rank, int from, int to, cudaStream_t stream) = 0;

  void allocate_tensors() {
    for (int rank = 0; rank < ranks(); ++rank) {
      for (void*& tensor : tensors_[rank]) tensor = device_zeros(setup_.max_bytes);
      if (!norms()) continue;
      residuals_[rank] = device_zeros(setup_.max_bytes);
      new_residuals_[rank] = device_zeros(setup_.max_bytes);
      weights_[rank] = device_zeros(2 * hidden());
      if (centers()) shifts_[rank] = device_zeros(2 * hidden());
      if (quantises()) quantised_[rank] = device_zeros(setup_.max_bytes / 2);
    }
  }

  // `attributes` has room for two.
  cudaLaunchConfig_t config(cudaLaunchAttribute* attributes, cudaStream_t stream,
                            bool dependent) const {
    cudaLaunchConfig_t config{dim3(grid_), dim3(block_), 0, stream, attributes, 0};
    if (cluster_ > 0) {
      attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[config.numAttrs++].val.clusterDim = {unsigned(cluster_), 1, 1};
    }
    if (dependent) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    return config;
  }

  void launch(const void* kernel, void** args, cudaStream_t stream) const {
    cudaLaunchAttribute attributes[2]{};
    cudaLaunchConfig_t launch = config(attributes, stream, setup_.mode > 0);
    CUDA(cudaLaunchKernelExC(&launch, kernel, args));
  }

  const Setup setup_;
  void* tensors_[kMaxRanks][kTensors]{};
  void* residuals_[kMaxRanks]{};
  void* new_residuals_[kMaxRanks]{};
  void* weights_[kMaxRanks]{};
  void* shifts_[kMaxRanks]{};
  void* quantised_[kMaxRanks]{};
  size_t bytes_ = 0;
  int grid_ = 1, block_ = 32, cluster_ = 0;
};

// Instantiates a contender for 2, 4 or 8 ranks, the counts that all the peers support.
template <template <int> class Peer>
std::unique_ptr<Contender> for_ranks(const Setup& setup) {
  if (setup.streams.size() == 2) return std::make_unique<Peer<2>>(setup);
  if (setup.streams.size() == 4) return std::make_unique<Peer<4>>(setup);
  return std::make_unique<Peer<8>>(setup);
}

std::unique_ptr<Contender> make_ours(const Setup& setup);
std::unique_ptr<Contender> make_sglang(const Setup& setup);
std::unique_ptr<Contender> make_tensorrt_llm(const Setup& setup);
std::unique_ptr<Contender> make_vllm(const Setup& setup);
std::unique_ptr<Contender> make_flashinfer(const Setup& setup);
std::unique_ptr<Contender> make_nccl(const Setup& setup);
