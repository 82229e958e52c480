// NCCL. Algorithms: default, on ordinary memory, and symmetric, on registered windows and for the
// all-reduce in place. The mode is the symmetric kernels' grid, or 0 for NCCL's own choice.
#include <nccl.h>

#include <algorithm>

#include "contender.h"

namespace {

constexpr char kNccl[] = "libnccl.so.2";
// The library is loaded at run time, and a host often has an older one.
constexpr int kWantedVersion = NCCL_VERSION_CODE;

template <typename Body>
void as_group(int ranks, Body body) {
  CALL(kNccl, ncclGroupStart);
  for (int rank = 0; rank < ranks; ++rank) body(rank);
  CALL(kNccl, ncclGroupEnd);
}

// Setting it up takes seconds, so one serves all of a process's contenders. It owns their tensors,
// because NCCL remembers the memory that a graph has used.
class Session : Arena {
 public:
  explicit Session(const Setup& setup) : ranks_(setup.streams.size()), bytes_(setup.max_bytes) {
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    // A block takes a whole multiprocessor, and all ranks' must be resident.
    const int most_blocks = std::min(64, setup.share / 8 * 8);
    setenv("NCCL_MAX_CTAS", std::to_string(most_blocks).c_str(), 0);
    // Graphs and eager calls never overlap here, which spares NCCL an event node for each call.
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 0);
    // NCCL then reads the grid at each call, and not once a process.
    setenv("NCCL_NO_CACHE", "NCCL_SYM_CTAS", 1);

    int version;
    CALL(kNccl, ncclGetVersion, &version);
    if (version < kWantedVersion)
      die("NCCL is " + std::to_string(version) + ", not " + std::to_string(kWantedVersion));
    const int devices[kMaxRanks]{};
    CALL(kNccl, ncclCommInitAll, comms_, ranks_, devices);
    for (int rank = 0; rank < ranks_; ++rank) ordinary_[rank] = device_zeros(kTensors * bytes_);
  }

  ncclComm_t comm(int rank) const { return comms_[rank]; }

  void* tensor(int rank, int index, bool symmetric) {
    if (symmetric && !symmetric_[0]) register_windows();
    return static_cast<char*>((symmetric ? symmetric_ : ordinary_)[rank]) + index * bytes_;
  }

 private:
  void register_windows() {
    const size_t bytes = kTensors * bytes_;
    for (int rank = 0; rank < ranks_; ++rank) CALL(kNccl, ncclMemAlloc, &symmetric_[rank], bytes);
    as_group(ranks_, [&](int rank) {
      CALL(kNccl, ncclCommWindowRegister, comms_[rank], symmetric_[rank], bytes, &windows_[rank],
           NCCL_WIN_COLL_SYMMETRIC);
    });
  }

  const int ranks_;
  const size_t bytes_;
  ncclComm_t comms_[kMaxRanks];
  ncclWindow_t windows_[kMaxRanks];
  void *ordinary_[kMaxRanks]{}, *symmetric_[kMaxRanks]{};
};

class Nccl final : public Contender {
 public:
  Nccl(const Setup& setup, Session& session)
      : Contender(setup), session_(session), symmetric_(setup.algorithm == "symmetric") {
    if (norms()) die("NCCL has no fused norm");
    for (int rank = 0; rank < ranks(); ++rank) {
      for (int index = 0; index < kTensors; ++index)
        tensors_[rank][index] = session.tensor(rank, index, symmetric_);
    }
    setenv("NCCL_SYM_CTAS", std::to_string(setup.mode).c_str(), 1);
  }

  bool in_place() const override { return symmetric_ && !exchanges(); }

  void enqueue_all(int from, int to) override {
    as_group(ranks(), [&](int rank) { enqueue(rank, from, to, stream(rank)); });
  }

 private:
  int plan() override {
    if (setup_.mode > share()) return 0;
    // NCCL connects the ranks at the first call that needs it, so that call is not a captured one.
    // It cannot stall on a lazy load: the first rank loads the kernel before any rank runs it.
    enqueue_all(in_place() ? 1 : 0, 1);
    const Deadline deadline(Deadline::kWait);
    for (cudaStream_t stream : setup_.streams) CUDA(cudaStreamSynchronize(stream));
    return 1;
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    void *input = tensor(rank, from), *output = tensor(rank, to);
    const ncclComm_t comm = session_.comm(rank);
    if (operation() == Operation::kAllGather) {
      CALL(kNccl, ncclAllGather, input, output, shard(), ncclHalf, comm, stream);
    } else if (operation() == Operation::kReduceScatter) {
      CALL(kNccl, ncclReduceScatter, input, output, shard(), ncclHalf, ncclSum, comm, stream);
    } else if (operation() == Operation::kAllToAll) {
      CALL(kNccl, ncclAlltoAll, input, output, shard(), ncclHalf, comm, stream);
    } else {
      CALL(kNccl, ncclAllReduce, input, output, count(), ncclHalf, ncclSum, comm, stream);
    }
  }

  Session& session_;
  const bool symmetric_;
};

}  // namespace

std::unique_ptr<Contender> make_nccl(const Setup& setup) {
  static Session* const session = new Session(setup);
  return std::make_unique<Nccl>(setup, *session);
}
