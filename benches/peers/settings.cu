#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "data.h"
#include "norm.h"
#include "products.h"
#include "settings.h"

namespace {

// Each call's output is the next one's input. An exchange, whose two tensors may differ in size,
// reads the same input every time.
class Chained final : public Setting {
 public:
  void new_inputs(const Contender& contender, uint64_t seed) override {
    if (contender.quantises()) die("an FP8 output cannot be the next call's input");
    draw_inputs(contender, seed, input(contender, 0), magnitude(contender));
  }

  void enqueue(Contender& contender, int call) override {
    contender.enqueue_all(input(contender, call), output(contender, call));
  }

  bool has_producer() const override { return false; }

  uint64_t wrong(const Contender& contender, uint64_t seed, int calls, int replays) override {
    const int last = output(contender, calls - 1);
    if (contender.exchanges()) return wrong_after_exchange(contender, last, seed);
    const int length = contender.in_place() ? calls * replays : (calls - 1) % kLongest + 1;
    // A chain in place has no input to go back to, so a long one overflows.
    if (length > kLongest) return 0;
    const Chain chain{seed, magnitude(contender), float(contender.ranks()), length};
    return wrong_after_chain(contender, last, chain);
  }

 private:
  // Each sum multiplies the values by up to 8. From 2^-8, eight calls stay finite in float16, and
  // then the chain goes back to its first input.
  static constexpr int kLongest = 8;
  static float magnitude(const Contender& contender) {
    return contender.operation() == Operation::kAllReduce ? 1.f / 256 : 1;
  }

  static int output(const Contender& contender, int call) {
    return contender.in_place() || contender.exchanges() ? 1 : 1 + call % 2;
  }

  static int input(const Contender& contender, int call) {
    if (contender.in_place()) return 1;
    return contender.exchanges() || call % kLongest == 0 ? 0 : output(contender, call - 1);
  }
};

template <typename T>
__global__ void scale(Eight<T>* to, const Eight<T>* from, size_t count, float factor) {
  EACH_INDEX(i, count) {
    Eight<T> packet = from[i];
    for (T& value : packet.values) value = float(value) * factor;
    to[i] = packet;
  }
}

// A kernel with no PDL and no trigger makes each call's input from the last one's output. It
// divides by minus the number of ranks, so sums keep their size, and a stale one has the wrong
// sign.
class Plain final : public Setting {
 public:
  void new_inputs(const Contender& contender, uint64_t seed) override {
    draw_inputs(contender, seed, kOutput, 1);
  }

  void enqueue(Contender& contender, int) override {
    produce(contender, factor(contender));
    contender.enqueue_all(input(contender), kOutput);
  }

  // With no sum to undo a division, data in place would soon be zeros.
  void enqueue_producer_alone(const Contender& contender) override { produce(contender, -1); }

  uint64_t wrong(const Contender& contender, uint64_t seed, int calls, int replays) override {
    const int length = contender.quantises() ? 1 : calls * replays;
    return wrong_after_chain(contender, kOutput, {seed, factor(contender), -1, length});
  }

 private:
  static constexpr int kOutput = 1;
  static int input(const Contender& contender) { return contender.in_place() ? kOutput : 0; }
  static float factor(const Contender& contender) { return -1.f / contender.ranks(); }

  static void produce(const Contender& contender, float factor) {
    (contender.bfloat16() ? produce_as<nv_bfloat16> : produce_as<half>)(contender, factor);
  }

  // Blocks that are narrow, use no shared memory and wait for nothing find room beside the other
  // ranks' waiting blocks. The grid is at most what the rank's multiprocessors hold.
  template <typename T>
  static void produce_as(const Contender& contender, float factor) {
    constexpr int kThreads = 256;
    const int packets = contender.count() / 8;
    const int blocks = std::min((packets + kThreads - 1) / kThreads, 8 * contender.share());
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      scale<T><<<blocks, kThreads, 0, contender.stream(rank)>>>(
          static_cast<Eight<T>*>(contender.tensor(rank, input(contender))),
          static_cast<Eight<T>*>(contender.tensor(rank, kOutput)), packets, factor);
    }
  }
};

// cuBLAS makes each call's input, as a row-parallel layer does. Its blocks need most of a
// multiprocessor, which a late rank would not find beside waiting blocks, so the ranks must be
// partitioned.
class Product final : public Setting {
 public:
  // Both factors are signs. So a product is a multiple of 1/16 whose deviation is 0.7, and sums of
  // them are exact in float16.
  void new_inputs(const Contender& contender, uint64_t seed) override {
    if (contender.operation() != Operation::kAllReduce || contender.in_place())
      die("behind a product, only the all-reduce out of place is timed");
    if (contender.tokens() != tokens_) resize(contender);
    for (int rank = 0; rank < contender.ranks(); ++rank)
      draw_signs(layers_[rank].activations, tokens_ * kDepth, seed, rank, 1);
    draw_inputs(contender, seed, kSpare, 1);
  }

  void enqueue(Contender& contender, int) override {
    enqueue_producer_alone(contender);
    contender.enqueue_all(kInput, kOutput);
  }

  void enqueue_producer_alone(const Contender& contender) override {
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      const Layer& layer = layers_[rank];
      multiply_by_cublas({layer.activations, layer.weights, contender.tensor(rank, kInput), tokens_,
                          kDepth, kHidden, false, contender.stream(rank), contender.share()});
    }
  }

  uint64_t wrong(const Contender& contender, uint64_t, int, int) override {
    return wrong_sums_of_tensor(contender, kOutput, kInput);
  }

 private:
  static constexpr int kInput = 0, kOutput = 1, kSpare = 2;
  static constexpr int kDepth = 512;

  struct Layer {
    half *weights, *activations;
  };

  void create_layer(const Contender& contender, int rank) {
    Layer& layer = layers_.emplace_back();
    layer.weights = lasting_.device_zeros<half>(2 * kDepth * kHidden);
    draw_signs(layer.weights, kDepth * kHidden, 0, rank, 1.f / 32);
  }

  void resize(const Contender& contender) {
    while (int(layers_.size()) < contender.ranks()) create_layer(contender, layers_.size());
    tokens_ = contender.tokens();
    of_size_ = std::make_unique<Arena>();
    for (Layer& layer : layers_)
      layer.activations = of_size_->device_zeros<half>(2 * tokens_ * kDepth);
    // cuBLAS loads a shape's kernel at its first use, which had better not be in a capture.
    CUDA(cudaDeviceSynchronize());
    enqueue_producer_alone(contender);
    for (int rank = 0; rank < contender.ranks(); ++rank)
      CUDA(cudaStreamSynchronize(contender.stream(rank)));
  }

  Arena lasting_;
  std::unique_ptr<Arena> of_size_;
  std::vector<Layer> layers_;
  int tokens_ = 0;
};

}  // namespace

std::unique_ptr<Setting> make_setting(const std::string& name) {
  if (name == "plain") return std::make_unique<Plain>();
  if (name == "product") return std::make_unique<Product>();
  if (name == "chained") return std::make_unique<Chained>();
  return make_layer(name);
}
