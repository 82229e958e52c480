// trt-allreduce through its C API, with its default options. Algorithms: auto, oneshot, twoshot,
// and registered, which is auto in place on registered memory.
#include <map>
#include <thread>

#include "contender.h"
#include "trt_allreduce.h"

namespace {

void check(trtar_status status) {
  if (status != TRTAR_OK) die(trtar_last_error());
}

class Ours final : public Contender {
 public:
  explicit Ours(const Setup& setup) : Contender(setup) {
    const std::map<std::string, trtar_strategy> strategies{{"auto", TRTAR_AUTO},
                                                           {"registered", TRTAR_AUTO},
                                                           {"oneshot", TRTAR_ONESHOT},
                                                           {"twoshot", TRTAR_TWOSHOT}};
    strategy_ = strategies.at(setup.algorithm);
    const std::vector<int> devices(setup.ranks, 0);
    const trtar_options options{sizeof options, nullptr, 3.0, 0, "", 0};
    check(trtar_comm_create_all(comms_, devices.data(), setup.ranks, &options));
    in_place() ? allocate_registered() : allocate_tensors();
  }

  ~Ours() override {
    for (int rank = 0; rank < setup_.ranks; ++rank) {
      for (void* tensor : tensors_[rank]) {
        if (in_place()) check(trtar_free(tensor));
      }
      trtar_comm_destroy(comms_[rank]);
    }
  }

  bool in_place() const override { return setup_.algorithm == "registered"; }
  bool resize(size_t bytes) override { return bytes_ = bytes, true; }

  void enqueue(int rank, int from, int to, cudaStream_t stream) override {
    check(trtar_all_reduce(comms_[rank], tensor(rank, from), tensor(rank, to), bytes_ / 2,
                           TRTAR_FLOAT16, strategy_, 0, stream));
  }

  void check_status() const override {
    for (int rank = 0; rank < setup_.ranks; ++rank) check(trtar_comm_status(comms_[rank]));
  }

 private:
  void allocate_registered() {
    std::vector<std::thread> threads;
    for (int rank = 0; rank < setup_.ranks; ++rank) {
      threads.emplace_back([this, rank] {
        for (void*& tensor : tensors_[rank])
          check(trtar_comm_alloc(comms_[rank], setup_.max_bytes, &tensor));
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  trtar_comm* comms_[kMaxRanks];
  trtar_strategy strategy_;
};

}  // namespace

std::unique_ptr<Contender> make_ours(const Setup& setup) { return std::make_unique<Ours>(setup); }
