// Launches SGLang's kernels with upstream's geometry. Algorithms: oneshot and twoshot, which push,
// and registered, its in-place two-shot pull. The first two have a form with the norm.
#include <algorithm>

#include "contender.h"
#include "distributed/custom_all_reduce.cuh"
#include "distributed/custom_all_reduce_rmsnorm.cuh"
#include "norm.h"

namespace {

using namespace sglang;

template <int kRanks>
class Sglang final : public Contender {
 public:
  explicit Sglang(const Setup& setup)
      : Contender(setup), slot_bytes_(setup.max_bytes + 4 * kHidden) {
    allocate_tensors();
    std::vector<void*> inputs;
    for (int rank = 0; rank < kRanks; ++rank) {
      slots_[rank] = device_zeros<uint8_t>(2 * kRanks * slot_bytes_);
      semaphores_[rank] = device_zeros<device::distributed::Semaphore>(1 << 16);
      counters_[rank] = device_zeros<device::distributed::EpochCounter>(4096);
      partials_[rank] = device_zeros<uint64_t>(setup.max_bytes / 512 * sizeof(uint64_t));
      inputs.push_back(tensor(rank, 1));
    }
    peer_inputs_ = device_copy(inputs);
    kernel_ = setup.mode ? kernel<fp16_t, true>() : kernel<fp16_t, false>();
    if (bfloat16()) kernel_ = setup.mode ? kernel<bf16_t, true>() : kernel<bf16_t, false>();
  }

  bool in_place() const override { return setup_.algorithm == "registered"; }

 private:
  int plan() override {
    const int vectors = in_place() ? (bytes_ / 16 + kRanks - 1) / kRanks : bytes_ / 16;
    grid_ = in_place() ? std::min(64, share()) : share();
    for (block_ = 128; block_ < 1024 && (vectors + block_ - 1) / block_ > share();) block_ *= 2;
    if (norms() && setup_.algorithm == "twoshot") block_ = kNormThreads;
    return 1;
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    const uint32_t vectors = bytes_ / 16, own = rank;
    AllReducePushParams<kRanks> push{tensor(rank, from),
                                     tensor(rank, to),
                                     vectors,
                                     own,
                                     {{}, counters_[rank], nullptr, slot_bytes_}};
    AllReducePullParams<kRanks> pull{tensor(rank, to), vectors, own, peer_inputs_, {}};
    for (int peer = 0; peer < kRanks; ++peer) {
      push.ws.workspaces[peer] = slots_[peer];
      pull.ws.semaphores[peer] = semaphores_[peer];
    }
    const uint32_t rows = tokens();
    AllReduceRMSNormParams<kRanks> norm{tensor(rank, from),
                                        residual(rank),
                                        weight(rank),
                                        tensor(rank, to),
                                        new_residual(rank),
                                        rows,
                                        kHidden / 8,
                                        (rows + kRanks - 1) / kRanks,
                                        own,
                                        kEps,
                                        1.f / kHidden,
                                        partials_[rank],
                                        push.ws};
    void* args[] = {norms() ? &norm : in_place() ? static_cast<void*>(&pull) : &push};
    launch(kernel_, args, stream);
  }

  static constexpr int kNormThreads = 256;

  template <typename T, bool kDependent>
  const void* kernel() const {
    if (norms() && setup_.algorithm == "oneshot")
      return (const void*)all_reduce_rmsnorm_1shot_push_kernel<T, kRanks, kDependent>;
    if (norms())
      return (
          const void*)all_reduce_rmsnorm_2shot_push_kernel<T, kRanks, kNormThreads, 4, kDependent>;
    using InGraph = LoadStoreImpl<device::AlignedVector<packed_t<T>, 4>, kRanks, true>;
    if (in_place())
      return (const void*)all_reduce_2shot_pull_kernel<InGraph, T, kRanks, kDependent>;
    if (setup_.algorithm == "oneshot")
      return (const void*)all_reduce_1shot_push_kernel<T, kRanks, kDependent>;
    return (const void*)all_reduce_2shot_push_kernel<T, kRanks, kDependent>;
  }

  const uint32_t slot_bytes_;
  const void* kernel_;
  uint8_t* slots_[kRanks];
  device::distributed::Semaphore* semaphores_[kRanks];
  device::distributed::EpochCounter* counters_[kRanks];
  uint64_t* partials_[kRanks];
  void** peer_inputs_;
};

}  // namespace

std::unique_ptr<Contender> make_sglang(const Setup& setup) { return for_ranks<Sglang>(setup); }
