// trt-allreduce through its C API, with its default options. Algorithms: auto, oneshot, twoshot,
// ring, registered, which is auto on registered memory and for a sum in place, unfused, which is
// auto and then a norm kernel, shm, which is auto on that transport, and products, which is a layer
// on our own.
#include <cuda_fp16.h>

#include <map>
#include <thread>

#include "contender.h"
#include "norm.h"
#include "trt_allreduce.h"

namespace {

void check(trtar_status status) {
  if (status != TRTAR_OK) die(trtar_last_error());
}

constexpr int kRowThreads = kHidden / 8;
using Packet = Eight<half>;

// A block for each row, or as many as are launched.
__global__ __launch_bounds__(kRowThreads, 4) void norm_rows(Packet* tensor, const Packet* residual,
                                                            Packet* new_residual,
                                                            const Packet* weight, int rows) {
  const Packet own_weight = weight[threadIdx.x];
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    const int at = row * kRowThreads + threadIdx.x;
    const Packet sum = tensor[at];
    Packet renewed = residual[at];
    tensor[at] = add_and_norm(sum, renewed, own_weight);
    new_residual[at] = renewed;
  }
}

// Creating them loads every kernel, so one group serves all of a process's contenders.
trtar_comm* const* communicators(int ranks, bool through_shm) {
  static trtar_comm* groups[2][kMaxRanks];
  trtar_comm** comms = groups[through_shm];
  if (comms[0]) return comms;
  const int devices[kMaxRanks]{};
  trtar_options options{sizeof options, nullptr, 3.0, 0, ""};
  options.transport = through_shm ? TRTAR_TRANSPORT_SHM : TRTAR_TRANSPORT_P2P;
  check(trtar_comm_create_all(comms, devices, ranks, &options));
  return comms;
}

class Ours final : public Contender {
 public:
  explicit Ours(const Setup& setup)
      : Contender(setup), comms_(communicators(ranks(), setup.algorithm == "shm")) {
    const std::map<std::string, trtar_strategy> strategies{
        {"auto", TRTAR_AUTO},       {"registered", TRTAR_AUTO}, {"unfused", TRTAR_AUTO},
        {"oneshot", TRTAR_ONESHOT}, {"twoshot", TRTAR_TWOSHOT}, {"ring", TRTAR_RING},
        {"shm", TRTAR_AUTO},        {"products", TRTAR_AUTO}};
    strategy_ = strategies.at(setup.algorithm);
    is_registered() ? allocate_registered() : allocate_tensors();
    // No layer is wider or deeper than twice the hidden size.
    scratch_bytes_ = multiplies() ? trtar_product_scratch_bytes(setup.max_bytes / 2 / kHidden,
                                                                kHidden, 2 * kHidden)
                                  : 0;
    for (int rank = 0; scratch_bytes_ && rank < ranks(); ++rank)
      scratch_[rank] = device_zeros(scratch_bytes_);
    // As our kernels have it, so that they can share a multiprocessor.
    CUDA(cudaFuncSetAttribute(norm_rows, cudaFuncAttributePreferredSharedMemoryCarveout,
                              cudaSharedmemCarveoutMaxShared));
  }

  ~Ours() override {
    for (int rank = 0; is_registered() && rank < ranks(); ++rank) {
      for (void* tensor : tensors_[rank]) check(trtar_free(tensor));
    }
  }

  bool in_place() const override { return is_registered() && !exchanges(); }

  bool multiplies() const override { return setup_.algorithm == "products"; }

  void enqueue_layer(int rank, const LayerCall& layer) override {
    const size_t rows = tokens(), depth = layer.depth;
    if (layer.up) {
      trtar_column_parallel up{sizeof up, dtype(), TRTAR_RMS_NORM, dtype(), TRTAR_SILU,
                               kEps,      0,       rows,           kHidden, depth};
      up.input = tensor(rank, layer.from), up.norm_weight = weight(rank), up.output = layer.between;
      up.weight = layer.up, up.gate = static_cast<const half*>(layer.up) + depth * kHidden;
      up.scratch = scratch_[rank], up.scratch_bytes = scratch_bytes_;
      check(trtar_norm_matmul(comms_[rank], &up, stream(rank)));
    }
    const trtar_row_parallel down{
        sizeof down,    dtype(),       rows,    depth,          kHidden,
        layer.between,  layer.down,    nullptr, residual(rank), tensor(rank, layer.to),
        scratch_[rank], scratch_bytes_};
    check(trtar_matmul_all_reduce(comms_[rank], &down, strategy_, 0, stream(rank)));
  }

  void check_status() const override {
    for (int rank = 0; rank < ranks(); ++rank) check(trtar_comm_status(comms_[rank]));
  }

 private:
  // Blocks that are launched early wait on the GPU, so they must keep to the rank's share.
  int plan() override {
    block_ = kRowThreads;
    grid_ = setup_.mode ? std::min(tokens(), 3 * share()) : tokens();
    return 1;
  }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    void *input = tensor(rank, from), *output = tensor(rank, to);
    if (norms() && setup_.algorithm != "unfused") {
      trtar_norm norm{sizeof norm, centers() ? TRTAR_LAYER_NORM : TRTAR_RMS_NORM, dtype(), dtype(),
                      kEps};
      norm.rows = tokens(), norm.hidden = hidden();
      norm.input = input, norm.residual = residual(rank);
      norm.weight = weight(rank), norm.shift = shifts_[rank];
      norm.normed = output, norm.new_residual = new_residual(rank);
      if (quantises())
        norm.fp8_output = 1, norm.out_scale = kOutScale, norm.normed = quantised(rank);
      return check(trtar_all_reduce_norm(comms_[rank], &norm, strategy_, 0, stream));
    }
    check(collective()(comms_[rank], input, output, exchanges() ? shard() : count(), dtype(),
                       strategy_, 0, stream));
    if (!norms()) return;
    int rows = tokens();
    void* args[] = {&output, &residuals_[rank], &new_residuals_[rank], &weights_[rank], &rows};
    launch((const void*)norm_rows, args, stream);
  }

  bool is_registered() const { return setup_.algorithm == "registered"; }

  trtar_dtype dtype() const { return bfloat16() ? TRTAR_BFLOAT16 : TRTAR_FLOAT16; }

  decltype(&trtar_all_reduce) collective() const {
    if (operation() == Operation::kAllGather) return trtar_all_gather;
    if (operation() == Operation::kReduceScatter) return trtar_reduce_scatter;
    if (operation() == Operation::kAllToAll) return trtar_all_to_all;
    return trtar_all_reduce;
  }

  void allocate_registered() {
    std::vector<std::thread> threads;
    for (int rank = 0; rank < ranks(); ++rank) {
      threads.emplace_back([this, rank] {
        for (void*& tensor : tensors_[rank])
          check(trtar_comm_alloc(comms_[rank], setup_.max_bytes, &tensor));
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  trtar_comm* const* const comms_;
  trtar_strategy strategy_;
  void* scratch_[kMaxRanks]{};
  size_t scratch_bytes_;
};

}  // namespace

std::unique_ptr<Contender> make_ours(const Setup& setup) { return std::make_unique<Ours>(setup); }
