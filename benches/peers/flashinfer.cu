// Launches FlashInfer's own kernels: its all-reduce for PCIe, and its wide norm for two ranks.
#include <algorithm>
#include <map>

#include "contender.h"
#include "flashinfer/comm/allreduce_fusion_ws2_specialized.cuh"
#include "flashinfer/comm/pcie_ipc_all_reduce.cuh"
#include "norm.h"

namespace {

namespace pcie = flashinfer::comm::pcie_ipc;
namespace ws2 = flashinfer::allreduce_fusion_ws2;

// Algorithms: upstream's variants unstaged, staged, ring (4 and 8 ranks) and flat (8 ranks).
class PcieAllReduce final : public Contender {
 public:
  explicit PcieAllReduce(const Setup& setup) : Contender(setup), max_count_(setup.max_bytes / 2) {
    const std::map<std::string, pcie::Variant> variants{{"unstaged", pcie::Variant::kUnstaged},
                                                        {"staged", pcie::Variant::kStaged},
                                                        {"ring", pcie::Variant::kStagedRing},
                                                        {"flat", pcie::Variant::kFlatStaged}};
    variant_ = variants.at(setup.algorithm);
    allocate_tensors();
    const auto layout = pcie::compute_workspace_layout(ranks(), max_count_, 2, kMaxBlocks);
    int64_t workspaces[kMaxRanks];
    for (int rank = 0; rank < ranks(); ++rank)
      workspaces[rank] = reinterpret_cast<int64_t>(device_zeros(layout.total_bytes));
    for (int rank = 0; rank < ranks(); ++rank)
      views_[rank] = pcie::make_peer_views(workspaces, ranks(), rank, layout);
  }

  void choose(int tactic) override { std::tie(grid_, block_) = tactics_[tactic]; }

 private:
  static constexpr int kMaxBlocks = 128;

  // Upstream's autotuner tries these grids, with at most a block for each multiprocessor. Left out
  // are those that give a thread over 16 packets and yet use under a quarter of the rank's threads.
  int plan() override {
    const int multiple = ranks() == 8 && variant_ == pcie::Variant::kStaged ? 4 : 1;
    const size_t fewest_threads = std::min<size_t>(bytes_ / 16 / 16, share() / 8 * 8 * 1024 / 4);
    tactics_.clear();
    for (int blocks : {1, 2, 4, 8, 12, 16, 32, 64, 96, 128}) {
      if (blocks > share() || blocks % multiple != 0) continue;
      for (int threads : {64, 128, 256, 512, 1024}) {
        if (size_t(blocks * threads) >= fewest_threads) tactics_.emplace_back(blocks, threads);
      }
    }
    return tactics_.size();
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    bfloat16() ? enqueue_as<nv_bfloat16>(rank, from, to, stream)
               : enqueue_as<half>(rank, from, to, stream);
  }

  template <typename T>
  void enqueue_as(int rank, int from, int to, cudaStream_t stream) {
    CUDA(pcie::all_reduce(static_cast<const T*>(tensor(rank, from)),
                          static_cast<T*>(tensor(rank, to)), count(), views_[rank], rank, ranks(),
                          kMaxBlocks, max_count_, grid_, block_, variant_, setup_.mode > 0,
                          stream));
  }

  const int64_t max_count_;
  pcie::Variant variant_;
  pcie::PeerViews views_[kMaxRanks];
  std::vector<std::pair<int, int>> tactics_;
};

// Upstream dispatches it only on compute capability 10.3, but it needs nothing that Hopper lacks.
class WideNorm final : public Contender {
 public:
  explicit WideNorm(const Setup& setup)
      : Contender(setup), capacity_(setup.max_bytes / ws2::kRowBytes) {
    static_assert(ws2::kHidden == kWideHidden);
    if (ranks() != 2) die("FlashInfer's wide norm is for 2 ranks");
    allocate_tensors();
    // Upstream's grid is all the blocks that its GPU holds, at every size.
    grid_ = ws2::max_grid(0) / ranks();
    const int64_t words = ws2::epoch_words(grid_);
    for (int rank = 0; rank < ranks(); ++rank) {
      regions_[rank] = device_zeros(ws2::region_bytes(capacity_));
      epochs_[rank] = device_zeros<uint32_t>(words * sizeof(uint32_t));
      CUDA(ws2::init(regions_[rank], capacity_, epochs_[rank], words, nullptr));
    }
  }

 private:
  int plan() override { return grid_ > 0; }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    CUDA(ws2::launch(tensor(rank, from), residual(rank), weight(rank), new_residual(rank),
                     tensor(rank, to), regions_[rank], regions_[1 - rank], epochs_[rank], capacity_,
                     tokens(), grid_, kEps, /*weight_bias=*/0, setup_.mode > 0, stream));
  }

  const int64_t capacity_;
  void* regions_[2];
  uint32_t* epochs_[2];
};

}  // namespace

std::unique_ptr<Contender> make_flashinfer(const Setup& setup) {
  if (setup.operation == Operation::kWideNorm) return std::make_unique<WideNorm>(setup);
  return std::make_unique<PcieAllReduce>(setup);
}
