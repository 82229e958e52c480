// Every kernel, by the name that src/device/kernel.rs asks for. nvcc builds this file for the GPU,
// and the C++ compiler builds it again for the host device.
#include "algorithms/exchange.h"
#include "algorithms/norm/local.h"
#include "algorithms/norm/oneshot.h"
#include "algorithms/norm/spread.h"
#include "algorithms/norm/twoshot.h"
#include "algorithms/oneshot.h"
#include "algorithms/ring.h"
#include "algorithms/staged.h"
#include "algorithms/twoshot.h"
#include "command/chain_step.h"
#include "command/soak.h"
#include "plan_executor/fast_path.h"
#include "plan_executor/general.h"
#include "protocol/frame.h"
#include "protocol/probe.h"
#include "protocol/progress.h"

#define TRTAR_KERNELS_FOR(X, type, T, ranks)                                \
  X(oneshot_##type##_##ranks, trtar_call_args, run_call<OneShot<T>, ranks>) \
  X(twoshot_##type##_##ranks, trtar_call_args, run_call<TwoShot<T>, ranks>) \
  X(staged_##type##_##ranks, trtar_call_args, run_call<Staged<T>, ranks>)   \
  X(ring_##type##_##ranks, trtar_call_args, run_call<Ring<T>, ranks>)

#define TRTAR_NORMS_FOR(X, type, T, ranks)                                                   \
  X(norm_spread_##type##_##ranks, trtar_norm_args, run_wrapped_call<SpreadNorm<T>, ranks>)   \
  X(norm_oneshot_##type##_##ranks, trtar_norm_args, run_wrapped_call<OneShotNorm<T>, ranks>) \
  X(norm_twoshot_##type##_##ranks, trtar_norm_args, run_wrapped_call<TwoShotNorm<T>, ranks>) \
  X(norm_staged_##type##_##ranks, trtar_norm_args, run_wrapped_call<StagedNorm<T>, ranks>)

#define TRTAR_EXCHANGES_FOR(X, type, T, ranks)              \
  X(exchange_lamport_##type##_##ranks, trtar_exchange_args, \
    run_wrapped_call<LamportExchange<T>, ranks>)            \
  X(exchange_staged_##type##_##ranks, trtar_exchange_args,  \
    run_wrapped_call<StagedExchange<T>, ranks>)

#define TRTAR_FOR_COMMON_RANKS(KERNELS, X, type, T) \
  KERNELS(X, type, T, 0) KERNELS(X, type, T, 2) KERNELS(X, type, T, 4) KERNELS(X, type, T, 8)

// 0 is kAnyRanks.
#define TRTAR_KERNELS_OF_TYPE(X, type, T)                                        \
  TRTAR_KERNELS_FOR(X, type, T, 0)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 2)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 3)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 4)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 5)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 6)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 7)                                               \
  TRTAR_KERNELS_FOR(X, type, T, 8)                                               \
  TRTAR_FOR_COMMON_RANKS(TRTAR_NORMS_FOR, X, type, T)                            \
  TRTAR_FOR_COMMON_RANKS(TRTAR_EXCHANGES_FOR, X, type, T)                        \
  X(norm_local_##type, trtar_norm_args, norm_locally<T>)                         \
  X(plan_##type, trtar_plan_args, run_wrapped_call<PlanExecutor<T>, kAnyRanks>)  \
  X(plan_fast_##type, trtar_plan_args, run_wrapped_call<FastPlan<T>, kAnyRanks>) \
  X(chain_step_##type, trtar_step_args, chain_step<T>)

#define TRTAR_KERNELS(X)                                       \
  TRTAR_KERNELS_OF_TYPE(X, float16, Float16)                   \
  TRTAR_KERNELS_OF_TYPE(X, bfloat16, BFloat16)                 \
  TRTAR_KERNELS_OF_TYPE(X, float32, Float32)                   \
  TRTAR_FOR_COMMON_RANKS(TRTAR_EXCHANGES_FOR, X, bytes, Bytes) \
  X(spread_abort, trtar_call_args, spread_abort)               \
  X(soak_fill, trtar_soak_args, soak::fill)                    \
  X(soak_check, trtar_soak_args, soak::check)                  \
  X(mark_progress, trtar_progress_args, mark_progress)         \
  X(probe, trtar_group, probe)                                 \
  X(empty, trtar_step_args, do_nothing)

using namespace trtar;

#ifdef __CUDACC__

#define TRTAR_DEFINE(name, Args, ...)                                              \
  extern "C" __global__ __launch_bounds__(                                         \
      TRTAR_MAX_THREADS, 1) void trtar_##name(const __grid_constant__ Args args) { \
    __VA_ARGS__(args);                                                             \
  }
TRTAR_KERNELS(TRTAR_DEFINE)

#else

#include <string_view>

#include "abi/host.h"

trtar_host_kernel trtar_host_find_kernel(const char* wanted) {
#define TRTAR_FIND(name, Args, ...)               \
  if (std::string_view(wanted) == "trtar_" #name) \
    return [](const void* args) { __VA_ARGS__(*static_cast<const Args*>(args)); };
  TRTAR_KERNELS(TRTAR_FIND)
  return nullptr;
}

#endif
