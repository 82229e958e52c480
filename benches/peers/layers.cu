// The settings that time a layer whole, with weights that are cold in L2.
//
//   sum-DEPTH   a row-parallel product and its sum, behind a plain kernel
//   mlp-INNER   a chain of gated MLPs, each with its residual and RMSNorm
//
// Both sizes are over all ranks. The products are cuBLAS's, in float16. With `-skinny` after the
// name they are the fastest of any library, in bfloat16, which is all that those kernels take.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <map>
#include <utility>

#include "data.h"
#include "norm.h"
#include "products.h"
#include "settings.h"

namespace {

// Over all ranks. It is ten times a Hopper's L2.
constexpr size_t kPoolElements = 320 << 20;
constexpr int kThreads = 256;

template <typename T>
__global__ void draw(T* to, size_t count, uint64_t seed, float magnitude) {
  EACH_INDEX(i, count) {
    uint64_t x = (seed << 40) + i + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    to[i] = magnitude * int32_t((x ^ x >> 27) * 0x94d049bb133111eb >> 32) * 0x1p-31f;
  }
}

__global__ void copy(uint4* to, const uint4* from, size_t count) {
  EACH_INDEX(i, count) to[i] = from[i];
}

__device__ float gated(float own, float gate) { return own * __fdividef(gate, 1 + __expf(-gate)); }

// A row of `both` has `width` packets of the weight's product, and then as many of the gate's.
template <typename T>
__global__ void activate(Eight<T>* to, const Eight<T>* both, int width) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  const size_t row = blockIdx.x * size_t(width);
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (column >= width) return;
  Eight<T> own = both[2 * row + column];
  const Eight<T> gate = both[2 * row + width + column];
  for (int i = 0; i < 8; ++i) own.values[i] = gated(own.values[i], gate.values[i]);
  to[row + column] = own;
}

// The reference works on one token, in float32, with a block for each element of a product.
template <typename T>
__device__ float dot(const float* row, const T* weights, int depth) {
  float sum = 0;
  for (int i = threadIdx.x; i < depth; i += kThreads) sum += row[i] * float(weights[i]);
  return block_sum(sum);
}

template <typename T>
__global__ void reference_up(float* to, const float* row, const T* up) {
  const float own = dot(row, up + size_t(blockIdx.x) * kHidden, kHidden);
  to[blockIdx.x] = gated(own, dot(row, up + size_t(gridDim.x + blockIdx.x) * kHidden, kHidden));
}

template <typename T>
__global__ void reference_down(float* sum, const float* row, const T* down, int depth) {
  const float term = dot(row, down + size_t(blockIdx.x) * depth, depth);
  if (threadIdx.x == 0) sum[blockIdx.x] += term;
}

template <typename T>
__global__ void widen(float* to, const T* from, int count) {
  EACH_INDEX(i, count) to[i] = from ? float(from[i]) : 0;
}

template <typename T>
__global__ void reference_norm(float* row, const T* weight) {
  float squares = 0;
  for (int i = threadIdx.x; i < kHidden; i += kThreads) squares += row[i] * row[i];
  const float scale = rsqrtf(block_sum(squares) / kHidden + kEps);
  for (int i = threadIdx.x; i < kHidden; i += kThreads) row[i] *= scale * float(weight[i]);
}

// Roundings in bfloat16 come to under 1% of a row's norm, and one rank's missing term to over 10%.
template <typename T>
__global__ void count_if_wrong(int* wrong, const T* got, const float* wanted) {
  float errors = 0, squares = 0;
  for (int i = threadIdx.x; i < kHidden; i += kThreads)
    errors += powf(float(got[i]) - wanted[i], 2), squares += wanted[i] * wanted[i];
  const bool is_right = block_sum(errors) <= 0.02f * 0.02f * block_sum(squares);
  if (threadIdx.x == 0 && !is_right) *wrong += kHidden;
}

template <typename T>
class Layer final : public Setting {
 public:
  Layer(bool is_mlp, int size) : is_mlp_(is_mlp), size_(size) {}

  void new_inputs(const Contender& contender, uint64_t seed) override {
    if (contender.norms() != is_mlp_)
      die("an MLP ends in the norm, and a product in the all-reduce");
    if (contender.tokens() != tokens_) resize(contender);
    for (int rank = 0; rank < contender.ranks() && !is_mlp_; ++rank)
      draw<<<528, kThreads>>>(own().inputs[rank], size_t(tokens_) * depth_, seed * kMaxRanks + rank,
                              1);
    draw_inputs(contender, seed, from(0), 1);
    // Every rank of an MLP starts from the same tokens.
    for (int rank = 1; rank < contender.ranks() && is_mlp_; ++rank)
      CUDA(cudaMemcpy(contender.tensor(rank, from(0)), contender.tensor(0, from(0)),
                      contender.bytes(), cudaMemcpyDefault));
    CUDA(cudaDeviceSynchronize());
  }

  void enqueue(Contender& contender, int call) override {
    if (!is_mlp_) enqueue_producer_alone(contender);
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      const LayerCall layer = call_of(contender, rank, call);
      contender.multiplies() ? contender.enqueue_layer(rank, layer)
                             : multiply(contender, rank, layer);
    }
    if (!contender.multiplies()) contender.enqueue_all(kTerm, from(call + 1));
  }

  bool has_producer() const override { return !is_mlp_; }
  bool is_layer() const override { return true; }

  void enqueue_producer_alone(const Contender& contender) override {
    const size_t packets = size_t(tokens_) * depth_ / 8;
    const int blocks = std::min<size_t>((packets + kThreads - 1) / kThreads, 8 * contender.share());
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      copy<<<blocks, kThreads, 0, contender.stream(rank)>>>(
          reinterpret_cast<uint4*>(own().between[rank]),
          reinterpret_cast<uint4*>(own().inputs[rank]), packets);
    }
  }

  // Each product is chosen in its place, beside the first collective that is timed.
  void tune(const Contender& contender, const std::function<double()>& time) override {
    Chosen& chosen = chosen_[tokens_];
    if (!kIsSkinny || contender.multiplies() || std::exchange(chosen.is_tuned, true)) return;
    double best = time();
    auto choose = [&](Multiplier& multiplier, int depth, int width) {
      std::vector<Multiplier> others = products_of_sglang(tokens_, depth, width);
      others.push_back({"tinygemm2", multiply_by_flashinfer});
      for (Multiplier other : others) {
        std::swap(multiplier, other);
        const double own = time();
        if (own >= best) multiplier = other;
        best = std::min(best, own);
      }
    };
    if (is_mlp_) choose(chosen.up, kHidden, 2 * depth_);
    choose(chosen.down, depth_, kHidden);
  }

  std::string kernels() const override {
    const Chosen& chosen = chosen_.at(tokens_);
    return is_mlp_ ? chosen.up.name + "," + chosen.down.name : chosen.down.name;
  }

  // Checks the last call's first and last token, from that call's input.
  uint64_t wrong(const Contender& contender, uint64_t, int calls, int) override {
    float *row = own().reference, *between = row + kHidden, *sum = between + depth_;
    CUDA(cudaMemset(own().wrong, 0, sizeof(int)));
    for (size_t token : {0, tokens_ - 1}) {
      auto row_of = [&](const void* tensor) {
        return static_cast<const T*>(tensor) + token * kHidden;
      };
      const auto* weight = static_cast<const T*>(contender.weight(0));
      widen<<<16, kThreads>>>(sum, is_mlp_ ? row_of(contender.residual(0)) : nullptr, kHidden);
      if (is_mlp_)
        widen<<<16, kThreads>>>(row, row_of(contender.tensor(0, from(calls - 1))), kHidden);
      // Our products norm a layer's input, and the others' collective its output.
      if (is_mlp_ && contender.multiplies()) reference_norm<<<1, kThreads>>>(row, weight);
      for (int rank = 0; rank < contender.ranks(); ++rank) {
        const LayerCall layer = call_of(contender, rank, calls - 1);
        if (is_mlp_)
          reference_up<<<depth_, kThreads>>>(between, row, static_cast<const T*>(layer.up));
        if (!is_mlp_) widen<<<16, kThreads>>>(between, own().inputs[rank] + token * depth_, depth_);
        reference_down<<<kHidden, kThreads>>>(sum, between, static_cast<const T*>(layer.down),
                                              depth_);
      }
      if (is_mlp_ && !contender.multiplies()) reference_norm<<<1, kThreads>>>(sum, weight);
      for (int rank = 0; rank < contender.ranks(); ++rank)
        count_if_wrong<<<1, kThreads>>>(own().wrong, row_of(contender.tensor(rank, from(calls))),
                                        sum);
    }
    int wrong;
    CUDA(cudaMemcpy(&wrong, own().wrong, sizeof wrong, cudaMemcpyDefault));
    return wrong;
  }

 private:
  static constexpr bool kIsSkinny = std::is_same_v<T, nv_bfloat16>;
  static constexpr int kTerm = 0;
  static int from(int call) { return 1 + call % 2; }

  struct Chosen {
    Multiplier up{"cuBLAS", multiply_by_cublas}, down = up;
    bool is_tuned = false;
  };

  struct Tensors : Arena {
    T *inputs[kMaxRanks], *both[kMaxRanks], *between[kMaxRanks];
    float* reference;
    int* wrong;
  };

  Tensors& own() const { return *tensors_; }

  // All layers of a type draw their weights from one pool.
  static const T* pool() {
    static T* weights = [] {
      T* all;
      CUDA(cudaMalloc(&all, kPoolElements * sizeof(T)));
      draw<<<528, kThreads>>>(all, kPoolElements, 0, 0.03f);
      return all;
    }();
    return weights;
  }

  LayerCall call_of(const Contender& contender, int rank, int call) const {
    const size_t matrix = size_t(kHidden) * depth_, layer = is_mlp_ ? 3 * matrix : matrix;
    const size_t share = kPoolElements / contender.ranks();
    const T* down = pool() + rank * share + call % (share / layer) * layer;
    return {from(call), from(call + 1),      is_mlp_ ? down + matrix : nullptr,
            down,       own().between[rank], depth_};
  }

  void multiply(const Contender& contender, int rank, const LayerCall& layer) {
    const cudaStream_t stream = contender.stream(rank);
    if (is_mlp_) {
      chosen_[tokens_].up.multiply({contender.tensor(rank, layer.from), layer.up, own().both[rank],
                                    tokens_, kHidden, 2 * depth_, kIsSkinny, stream,
                                    contender.share()});
      cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
      dependent.val.programmaticStreamSerializationAllowed = 1;
      const dim3 grid(tokens_, (depth_ / 8 + kThreads - 1) / kThreads);
      const cudaLaunchConfig_t config{grid, dim3(kThreads), 0, stream, &dependent, 1};
      CUDA(cudaLaunchKernelEx(&config, activate<T>, static_cast<Eight<T>*>(layer.between),
                              reinterpret_cast<const Eight<T>*>(own().both[rank]), depth_ / 8));
    }
    chosen_[tokens_].down.multiply({layer.between, layer.down, contender.tensor(rank, kTerm),
                                    tokens_, depth_, kHidden, kIsSkinny, stream,
                                    contender.share()});
  }

  void resize(const Contender& contender) {
    tokens_ = contender.tokens(), depth_ = size_ / contender.ranks();
    tensors_ = std::make_unique<Tensors>();
    const size_t bytes = sizeof(T) * tokens_ * depth_;
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      own().inputs[rank] = own().both[rank] = own().template device_zeros<T>(2 * bytes);
      own().between[rank] = own().template device_zeros<T>(bytes);
    }
    own().reference = own().template device_zeros<float>(sizeof(float) * (2 * kHidden + depth_));
    own().wrong = own().template device_zeros<int>(sizeof(int));
    pool();
    CUDA(cudaDeviceSynchronize());
    // cuBLAS loads a shape's kernel at its first use, which had better not be in a capture.
    for (int rank = 0; rank < contender.ranks(); ++rank) {
      multiply(contender, rank, call_of(contender, rank, 0));
      CUDA(cudaStreamSynchronize(contender.stream(rank)));
    }
  }

  const bool is_mlp_;
  const int size_;
  int tokens_ = 0, depth_ = 0;
  std::map<int, Chosen> chosen_;
  std::unique_ptr<Tensors> tensors_;
};

}  // namespace

std::unique_ptr<Setting> make_layer(const std::string& name) {
  const bool is_mlp = name.rfind("mlp-", 0) == 0;
  const int size = is_mlp || name.rfind("sum-", 0) == 0 ? std::atoi(name.c_str() + 4) : 0;
  if (size <= 0) die("unknown setting " + name);
  if (is_skinny(name)) return std::make_unique<Layer<nv_bfloat16>>(is_mlp, size);
  return std::make_unique<Layer<half>>(is_mlp, size);
}
