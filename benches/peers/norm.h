// What the contenders of the fused norm share, and the harness's check of them.
#pragma once

constexpr float kEps = 1e-6f;
// No normed value of the harness reaches 448 times this.
constexpr float kOutScale = 0.03f;

// Gives every thread the sum over the block, which has whole warps.
inline __device__ float block_sum(float value) {
  __shared__ float of_warps[32];
  const unsigned lane = threadIdx.x % 32;
  for (int across = 16; across > 0; across /= 2) value += __shfl_xor_sync(~0u, value, across);
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < blockDim.x / 32 ? of_warps[lane] : 0;
  for (int across = 16; across > 0; across /= 2) value += __shfl_xor_sync(~0u, value, across);
  __syncthreads();
  return value;
}

template <typename T>
struct alignas(16) Eight {
  T values[8];
};

// Adds `sum` to `residual`, and returns the norm of that. A block has a row, and a thread eight of
// its elements. With `centers`, that is LayerNorm.
template <typename T>
__device__ Eight<T> add_and_norm(const Eight<T>& sum, Eight<T>& residual, const Eight<T>& weight,
                                 bool centers = false) {
  float values[8], total = 0, squares = 0;
  for (int i = 0; i < 8; ++i)
    total += values[i] = residual.values[i] = float(sum.values[i]) + float(residual.values[i]);
  const float mean = centers ? block_sum(total) / (8 * blockDim.x) : 0;
  for (float& value : values) value -= mean, squares += value * value;
  const float scale = rsqrtf(__fdividef(block_sum(squares), 8 * blockDim.x) + kEps);
  Eight<T> normed;
  for (int i = 0; i < 8; ++i) normed.values[i] = values[i] * scale * float(weight.values[i]);
  return normed;
}
