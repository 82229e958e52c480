#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>

#include "data.h"
#include "norm.h"

namespace {

constexpr int kBlocks = 528, kThreads = 256;
// The residual and the weight are drawn as terms of other seeds.
constexpr uint64_t kResidualSeed = 1 << 24, kWeightSeed = 1 << 25;
// The contenders' norms round at different points. Beyond this many calls they drift too far apart
// to be compared, and need only be finite.
constexpr int kComparableNorms = 3;

// Odd multiples of 1/64 between -1 and 1. A sum of 2, 4 or 8 has at most 8 significant bits, and up
// to 8 times that sum has 11. So even a peer that adds in float16 is exact, in any order.
__device__ float term(uint64_t seed, int rank, size_t i) {
  uint64_t x = ((seed * kMaxRanks + rank) << 32) + i + 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return (2 * int(x >> 58) - 63) / 64.f;
}

__device__ float sum_of_terms(uint64_t seed, int ranks, size_t i) {
  float sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += term(seed, rank, i);
  return sum;
}

__device__ float weight_at(uint64_t seed, size_t i) {
  return 1 + term(seed + kWeightSeed, 0, i) / 2;
}

template <typename T, typename Value>
__global__ void fill(T* to, size_t count, Value value) {
  EACH_INDEX(i, count) to[i] = value(i);
}

template <typename T>
void draw(const Contender& contender, uint64_t seed, int source, float magnitude) {
  const size_t count = contender.count();
  for (int rank = 0; rank < contender.ranks(); ++rank) {
    for (int index = 0; index < kTensors; ++index) {
      if (index != source) CUDA(cudaMemset(contender.tensor(rank, index), 0xff, 2 * count));
    }
    fill<<<kBlocks, kThreads>>>(
        static_cast<T*>(contender.tensor(rank, source)), count,
        [=] __device__(size_t i) { return term(seed, rank, i) * magnitude; });
    if (!contender.norms()) continue;
    CUDA(cudaMemset(contender.new_residual(rank), 0xff, 2 * count));
    if (contender.quantises()) CUDA(cudaMemset(contender.quantised(rank), 0xff, count));
    fill<<<kBlocks, kThreads>>>(
        static_cast<T*>(contender.residual(rank)), count,
        [=] __device__(size_t i) { return term(seed + kResidualSeed, 0, i); });
    fill<<<kBlocks, kThreads>>>(static_cast<T*>(contender.weight(rank)), contender.hidden(),
                                [=] __device__(size_t i) { return weight_at(seed, i); });
  }
}

__device__ unsigned long long wrong;

// Gives what has been counted, and starts again.
uint64_t take_wrong() {
  const unsigned long long none = 0;
  unsigned long long counted;
  CUDA(cudaGetLastError());
  CUDA(cudaMemcpyFromSymbol(&counted, wrong, sizeof counted));
  CUDA(cudaMemcpyToSymbol(wrong, &none, sizeof none));
  return counted;
}

// A NaN differs from everything. Zeros of either sign are equal, since the peers change the sign.
template <typename Wanted>
__global__ void count_unequal(const half* got, size_t count, int rank, Wanted wanted) {
  unsigned long long own = 0;
  EACH_INDEX(i, count) own += !(float(got[i]) == wanted(rank, i));
  if (own) atomicAdd(&wrong, own);
}

template <typename Wanted>
uint64_t unequal(const Contender& contender, int output, size_t count, Wanted wanted) {
  for (int rank = 0; rank < contender.ranks(); ++rank) {
    const auto* got = static_cast<half*>(contender.tensor(rank, output));
    count_unequal<<<kBlocks, kThreads>>>(got, count, rank, wanted);
  }
  return take_wrong();
}

// A block follows one row through the chain.
template <typename T>
__global__ __launch_bounds__(kWideHidden /
                             8) void count_misnormed(const Eight<T>* got,
                                                     const __nv_fp8_e4m3* quantised, bool centers,
                                                     const Eight<T>* got_residual, int ranks,
                                                     Chain chain, float tolerance) {
  const size_t at = blockIdx.x * blockDim.x + threadIdx.x;
  const bool compared = chain.calls <= kComparableNorms;
  Eight<T> sum, residual, weight, new_residual = got_residual[at], normed = got[at];
  for (int i = 0; i < 8; ++i) {
    sum.values[i] = sum_of_terms(chain.seed, ranks, 8 * at + i) * chain.magnitude;
    residual.values[i] = term(chain.seed + kResidualSeed, 0, 8 * at + i);
    weight.values[i] = weight_at(chain.seed, 8 * threadIdx.x + i);
  }
  for (int call = 0; compared && call < chain.calls; ++call) {
    new_residual = residual;
    normed = add_and_norm(sum, new_residual, weight, centers);
    for (int i = 0; i < 8; ++i) sum.values[i] = float(normed.values[i]) * chain.gain;
  }
  auto near = [&](float value, float wanted) {
    return fabsf(value - wanted) <= tolerance * (fabsf(wanted) + 4);
  };
  for (int i = 0; i < 8; ++i) {
    const float wanted = normed.values[i];
    // FP8 has three bits of fraction, so its rounding is up to a sixteenth.
    const bool is_right = quantised ? fabsf(float(quantised[8 * at + i]) * kOutScale - wanted) <=
                                          fabsf(wanted) / 16 + tolerance
                                    : near(got[at].values[i], wanted);
    if (!is_right || !near(got_residual[at].values[i], new_residual.values[i]))
      atomicAdd(&wrong, 1);
  }
}

template <typename T>
uint64_t misnormed(const Contender& contender, int output, const Chain& chain, float tolerance) {
  for (int rank = 0; rank < contender.ranks(); ++rank) {
    count_misnormed<<<contender.tokens(), contender.hidden() / 8>>>(
        static_cast<const Eight<T>*>(contender.tensor(rank, output)),
        static_cast<const __nv_fp8_e4m3*>(contender.quantised(rank)), contender.centers(),
        static_cast<const Eight<T>*>(contender.new_residual(rank)), contender.ranks(), chain,
        tolerance);
  }
  return take_wrong();
}

struct OfEachRank {
  const half* tensors[kMaxRanks];
};

}  // namespace

void draw_inputs(const Contender& contender, uint64_t seed, int source, float magnitude) {
  (contender.bfloat16() ? draw<nv_bfloat16> : draw<half>)(contender, seed, source, magnitude);
  CUDA(cudaGetLastError());
  CUDA(cudaDeviceSynchronize());
}

void draw_signs(void* to, size_t count, uint64_t seed, int rank, float magnitude) {
  fill<<<kBlocks, kThreads>>>(static_cast<half*>(to), count, [=] __device__(size_t i) {
    return copysignf(magnitude, term(seed, rank, i));
  });
}

uint64_t wrong_after_chain(const Contender& contender, int output, const Chain& chain) {
  if (contender.bfloat16()) return misnormed<nv_bfloat16>(contender, output, chain, 0.04f);
  if (contender.norms()) return misnormed<half>(contender, output, chain, 0.01f);
  // The gain is plus or minus a power of two, so it scales exactly.
  const float factor = chain.magnitude * std::pow(chain.gain, chain.calls - 1);
  const int ranks = contender.ranks();
  return unequal(contender, output, contender.count(), [=] __device__(int, size_t i) {
    return sum_of_terms(chain.seed, ranks, i) * factor;
  });
}

uint64_t wrong_after_exchange(const Contender& contender, int output, uint64_t seed) {
  const size_t shard = contender.shard();
  const int ranks = contender.ranks();
  if (contender.operation() == Operation::kReduceScatter) {
    return unequal(contender, output, shard, [=] __device__(int rank, size_t i) {
      return sum_of_terms(seed, ranks, rank * shard + i);
    });
  }
  const size_t stride = contender.operation() == Operation::kAllToAll ? shard : 0;
  return unequal(contender, output, contender.count(), [=] __device__(int rank, size_t i) {
    return term(seed, i / shard, rank * stride + i % shard);
  });
}

uint64_t wrong_sums_of_tensor(const Contender& contender, int output, int input) {
  const int ranks = contender.ranks();
  OfEachRank inputs{};
  for (int rank = 0; rank < ranks; ++rank)
    inputs.tensors[rank] = static_cast<half*>(contender.tensor(rank, input));
  return unequal(contender, output, contender.count(), [=] __device__(int, size_t i) {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank) sum += float(inputs.tensors[rank][i]);
    return sum;
  });
}
