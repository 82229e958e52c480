#include <cuda.h>

#include <algorithm>

#include "ranks.h"

namespace {

constexpr char kDriver[] = "libcuda.so.1";

// Hopper gives out multiprocessors in eights, so each stream has at most `share`. Returns how many.
int create_green_streams(std::vector<cudaStream_t>& streams, int share) {
  CUdevice gpu;
  CUdevResource whole{};
  CALL(kDriver, cuDeviceGet, &gpu, 0);
  CALL(kDriver, cuDeviceGetDevResource, gpu, &whole, CU_DEV_RESOURCE_TYPE_SM);
  std::vector<CUdevResource> parts(streams.size());
  // A card whose clusters of multiprocessors are uneven may yield too few parts of the full size.
  for (int each = share / 8 * 8;; each -= 8) {
    if (each == 0) die("the GPU cannot be split into a green context for each rank");
    unsigned made = parts.size();
    CALL(kDriver, cuDevSmResourceSplitByCount, parts.data(), &made, &whole, nullptr, 0, each);
    if (made == parts.size()) break;
  }
  for (size_t rank = 0; rank < streams.size(); ++rank) {
    CUdevResourceDesc description;
    CUgreenCtx context;
    CALL(kDriver, cuDevResourceGenerateDesc, &description, &parts[rank], 1);
    CALL(kDriver, cuGreenCtxCreate, &context, description, gpu, CU_GREEN_CTX_DEFAULT_STREAM);
    CALL(kDriver, cuGreenCtxStreamCreate, &streams[rank], context, CU_STREAM_NON_BLOCKING, 0);
  }
  return parts[0].sm.smCount;
}

// Through the driver, since the runtime knows only the kernels that were linked with it.
Ranks::Launch last_launch_in(cudaGraph_t graph) {
  static const auto parameters_of = LOADED(kDriver, cuGraphKernelNodeGetParams);
  static const auto name_of = LOADED(kDriver, cuFuncGetName);
  size_t count;
  CUDA(cudaGraphGetNodes(graph, nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  CUDA(cudaGraphGetNodes(graph, nodes.data(), &count));
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    CUDA_KERNEL_NODE_PARAMS launch{};
    if (parameters_of(*node, &launch) != CUDA_SUCCESS) continue;
    const char* name;
    const bool named = launch.func && name_of(&name, launch.func) == CUDA_SUCCESS;
    return {named ? name : "", launch.gridDimX, launch.blockDimX};
  }
  return {};
}

__global__ void do_nothing() {}

// After a process's first few copies and memsets between kernels, every kernel of its graphs takes
// about 0.17 us longer, for good (driver 580). Any server is long past that point. Without this, it
// would come during some library's set-up, and favour those that were timed before.
void age_the_process(const std::vector<cudaStream_t>& streams) {
  constexpr size_t kBytes = 32 << 20;
  std::vector<char> on_host(16 << 10);
  char* on_gpu;
  CUDA(cudaMalloc(&on_gpu, kBytes));
  for (size_t turn = 0; turn < 64; ++turn) {
    cudaStream_t stream = streams[turn % streams.size()];
    CUDA(cudaMemsetAsync(on_gpu, 0, kBytes, stream));
    CUDA(cudaMemcpyAsync(on_gpu, on_host.data(), on_host.size(), cudaMemcpyDefault, stream));
    do_nothing<<<1, 1, 0, stream>>>();
    CUDA(cudaMemcpyAsync(on_host.data(), on_gpu, on_host.size(), cudaMemcpyDefault, stream));
  }
  CUDA(cudaFree(on_gpu));
}

}  // namespace

Ranks::Ranks(int count, bool partitioned)
    : streams_(count), starts_(count), stops_(count), graphs_(count) {
  CUDA(cudaSetDevice(0));
  CUDA(cudaDeviceGetAttribute(&share_, cudaDevAttrMultiProcessorCount, 0));
  share_ /= count;
  // Streams that are created together get hardware queues of their own.
  if (partitioned) {
    share_ = create_green_streams(streams_, share_);
  } else {
    for (auto& stream : streams_) CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  for (cudaEvent_t& event : starts_) CUDA(cudaEventCreate(&event));
  for (cudaEvent_t& event : stops_) CUDA(cudaEventCreate(&event));
  age_the_process(streams_);
}

// All ranks capture at once, because NCCL takes their calls as a group.
void Ranks::capture(const std::function<void()>& enqueue) {
  for (cudaGraphExec_t graph : graphs_) {
    if (graph) CUDA(cudaGraphExecDestroy(graph));
  }
  for (auto stream : streams_) CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  enqueue();
  CUDA(cudaGetLastError());
  std::vector<cudaGraph_t> captured;
  for (auto stream : streams_) CUDA(cudaStreamEndCapture(stream, &captured.emplace_back()));
  last_launch_ = last_launch_in(captured[0]);
  for (size_t rank = 0; rank < streams_.size(); ++rank) {
    CUDA(cudaGraphInstantiate(&graphs_[rank], captured[rank], 0));
    CUDA(cudaGraphUpload(graphs_[rank], streams_[rank]));
    CUDA(cudaGraphDestroy(captured[rank]));
  }
  wait();
}

void Ranks::run() {
  const Deadline deadline(Deadline::kWait);
  replay();
  wait();
}

double Ranks::time(int replays) {
  const Deadline deadline(Deadline::kWait);
  const size_t count = streams_.size();
  // The first replay absorbs the host's skew between the ranks.
  replay();
  for (size_t rank = 0; rank < count; ++rank) CUDA(cudaEventRecord(starts_[rank], streams_[rank]));
  for (int i = 0; i < replays; ++i) replay();
  for (size_t rank = 0; rank < count; ++rank) CUDA(cudaEventRecord(stops_[rank], streams_[rank]));
  wait();
  float slowest = 0, milliseconds;
  for (size_t rank = 0; rank < count; ++rank) {
    CUDA(cudaEventElapsedTime(&milliseconds, starts_[rank], stops_[rank]));
    slowest = std::max(slowest, milliseconds);
  }
  return slowest * 1e3 / replays;
}

void Ranks::replay() {
  for (size_t rank = 0; rank < streams_.size(); ++rank)
    CUDA(cudaGraphLaunch(graphs_[rank], streams_[rank]));
}

// Waiting for the device would not wait for a graph in a green context.
void Ranks::wait() {
  for (cudaStream_t stream : streams_) CUDA(cudaStreamSynchronize(stream));
}
