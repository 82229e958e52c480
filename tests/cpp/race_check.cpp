// Runs a seeded mix of operations, algorithms, sizes, grids and builds on one workspace, with
// nothing between the ranks but the kernels' own synchronisation. Meant for ThreadSanitizer, or for
// the host device's chaos.
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "algorithms/direct.h"
#include "algorithms/oneshot.h"
#include "algorithms/pairwise.h"
#include "algorithms/ring.h"
#include "algorithms/staged.h"
#include "algorithms/twoshot.h"
#include "race_codecs.h"
#include "race_group.h"
#include "race_products.h"

enum Algorithm { kOneShot, kTwoShot, kStaged, kRing, kPairwise };

template <int kRanks>
trtar_host_kernel kernel_for(Algorithm algorithm) {
  using Args = const trtar_call_args*;
  const trtar_host_kernel kernels[] = {
      [](const void* args) {
        run_call<DirectTwoShot<Float32, OneShot<Float32>>, kRanks>(*Args(args));
      },
      [](const void* args) {
        run_call<DirectTwoShot<Float32, TwoShot<Float32>>, kRanks>(*Args(args));
      },
      [](const void* args) {
        run_call<DirectTwoShot<Float32, Staged<Float32>>, kRanks>(*Args(args));
      },
      [](const void* args) { run_call<Ring<Float32>, kRanks>(*Args(args)); },
      [](const void* args) {
        run_call<DirectTwoShot<Float32, Pairwise<Float32>>, kAnyRanks>(*Args(args));
      },
  };
  return kernels[algorithm];
}

template <uint32_t kRanks>
void play(std::vector<Rank>& ranks, uint32_t own) {
  trtar_host_pool* pool = trtar_host_pool_create(setting.chaos_seed * (own + 1));
  std::mt19937 agreed(kRanks + setting.chaos_seed), mine(100 + own);
  for (uint32_t call = 0; call < setting.calls && !ranks[own].report.fault; ++call) {
#ifndef SUMS_ONLY
    const Turn turn{ranks[own], group_of(ranks, own), pool, call, agreed, mine};
    if (!setting.shared_output && agreed() % 2) norm<kRanks>(turn);
    if (!setting.shared_output && agreed() % 2) exchange<kRanks>(turn);
    if (!setting.shared_output && agreed() % 4 == 0) compressed<kRanks>(turn);
    if (!setting.shared_output && agreed() % 8 == 0) matmul_all_reduce<kRanks>(turn);
    if (!setting.shared_output && agreed() % 16 == 0) norm_and_product(turn);
#endif
    const auto algorithm = Algorithm(agreed() % 5);
    const uint32_t limit = agreed() % 2 ? 40 : kMaxCount;
    const uint32_t count = agreed() % limit & (agreed() % 4 ? ~3 : ~0), workers = 1 + agreed() % 3;
    const uint32_t shards = algorithm == kOneShot ? 1 : kRanks,
                   shard = (count + 4 * shards - 1) / (4 * shards);
    const bool one_pass = algorithm != kStaged && shard <= workers * kThreads;
    const bool registered = agreed() % 3 == 0 && mine() % 8 != 0 && algorithm != kRing && count > 0;

    float* input = ranks[own].input + (mine() % 4 == 0);
    float* output = setting.shared_output ? ranks[0].output
                    : mine() % 2          ? input
                                          : ranks[own].output;
    trtar_call_args args{};
    args.input = input;
    args.output = output;
    args.bytes = count * sizeof(float);
    args.span = algorithm == kStaged ? workers * TRTAR_TILE_GRANULE
                : one_pass           ? workers * kThreads
                                     : 32 + agreed() % 3 * 32;
    args.rounds = std::max((shard + args.span - 1) / args.span, 1u);
    args.one_pass = one_pass && !registered;
    args.mark = mark_of(call);
    args.signature = {{count, algorithm}};
    args.group = group_of(ranks, own);
    for (trtar_addresses& addresses : args.addresses) {
      if (registered) addresses = {uintptr_t(input) / 2, uintptr_t(output) / 2};
    }

    for (uint32_t i = 0; i < count; ++i) input[i] = (own + 1) * (i + call);
    const bool whole = (uintptr_t(input) | uintptr_t(output) | args.bytes) % sizeof(Packet) == 0;
    auto kernel = whole ? kernel_for<kRanks>(algorithm) : kernel_for<kAnyRanks>(algorithm);
    ranks[own].wrong += !trtar_host_pool_run(pool, kernel, &args, workers + 1, kThreads);
    for (uint32_t i = 0; i < count; ++i) {
      ranks[own].wrong += output[i] != kRanks * (kRanks + 1) / 2 * (i + call);
    }
  }
  trtar_host_pool_destroy(pool);
}

template <uint32_t kRanks>
uint32_t count_wrong() {
  std::vector<Rank> ranks(kRanks);
  std::vector<std::thread> threads;
  for (uint32_t own = 0; own < kRanks; ++own) {
    threads.emplace_back(play<kRanks>, std::ref(ranks), own);
  }
  for (std::thread& thread : threads) thread.join();
  uint32_t wrong = 0;
  for (const Rank& rank : ranks) {
    wrong +=
        rank.wrong + rank.report.fault + (!setting.shared_output && rank.state.direct_calls == 0);
  }
  return wrong;
}

// Block 1 of one launch takes its epoch, and then block 1 of another.
template <bool kOnePass>
bool sees_launches_take_turns() {
  std::vector<Rank> ranks(2);
  host::BlockState state;
  host::current = {0, 1, 1, 3, &state, nullptr};
  trtar_call_args args{};
  args.group = group_of(ranks, 0);
  auto may_send = [&](uint64_t launch) {
    args.mark = mark_of(launch);
    BasicCall<2, kOnePass> call(args);
    call.begin();
    call.clear_to_send();
    call.end();
    return call.healthy;
  };
  const bool first_passed = may_send(0) && !ranks[0].report.fault;
  return first_passed && !may_send(1) && ranks[0].report.fault == TRTAR_FAULT_OVERLAP;
}

// race_check [shared-output | chaos SEED TIMEOUT_MS]
int main(int argc, char** argv) {
  uint32_t wrong = !sees_launches_take_turns<false>() + !sees_launches_take_turns<true>();
  if (argc == 2) setting = {5, 0, setting.timeout_ns, true};
  if (argc == 4) setting = {150, std::stoul(argv[2]), std::stoul(argv[3]) * 1'000'000, false};
  wrong += count_wrong<2>();
#ifndef TWO_RANKS_ONLY
  if (!setting.shared_output) wrong += count_wrong<3>() + count_wrong<8>();
  setting.in_host_memory = true;
  if (!setting.shared_output) wrong += count_wrong<3>();
#endif
  std::printf("wrong %u\n", wrong);
  return wrong != 0;
}
