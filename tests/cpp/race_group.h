// The ranks of race_check.cpp, each with a small workspace.
#pragma once

#include <random>
#include <vector>

#include "abi/host.h"
#include "protocol/frame.h"

using namespace trtar;

constexpr uint32_t kThreads = 2, kMaxCount = 6000, kMaxSpan = 384, kMaxWorkers = 3;

struct Setting {
  uint32_t calls = 150;
  uint64_t chaos_seed = 0;
  uint64_t timeout_ns = 120'000'000'000;
  // A race, which the sanitizer must report.
  bool shared_output = false;
  bool in_host_memory = false;
};
inline Setting setting;

struct Rank {
  trtar_state state{};
  trtar_control control{};
  trtar_report report{};
  std::vector<Packet> lamport =
      std::vector(TRTAR_LAMPORT_BANKS * 2 * TRTAR_MAX_RANKS * kMaxSpan, poison());
  std::vector<Packet> stage =
      std::vector<Packet>((TRTAR_STAGE_BANKS * TRTAR_MAX_RANKS + 1) * kMaxSpan);
  alignas(16) float input[kMaxCount + 1], output[kMaxCount + 1];
  alignas(16) float residual[kMaxCount], new_residual[kMaxCount], weight[kMaxCount];
  uint32_t wrong = 0;
};

inline trtar_group group_of(std::vector<Rank>& ranks, uint32_t own) {
  trtar_group group{};
  group.rank = own;
  group.world_size = ranks.size();
  group.lamport_bank_packets = 2 * TRTAR_MAX_RANKS * kMaxSpan;
  group.stage_place_packets = kMaxSpan;
  group.in_host_memory = setting.in_host_memory;
  group.state = &ranks[own].state;
  group.own = &ranks[own].control;
  group.report = &ranks[own].report;
  group.timeout_ns = setting.timeout_ns;
  for (uint32_t i = 0; i < ranks.size(); ++i) {
    group.controls[i] = &ranks[i].control;
    group.lamport[i] = ranks[(own + i) % ranks.size()].lamport.data();
    group.stage[i] = ranks[(own + i) % ranks.size()].stage.data();
  }
  return group;
}

inline uint64_t mark_of(uint64_t launch) { return launch << 16 | 1; }

// One rank's part in one call.
struct Turn {
  // Sets the rest of `call`, which is `args` or lies at its start, and runs the kernel.
  void run(trtar_host_kernel kernel, trtar_call_args& call, uint32_t workers) const {
    call.mark = mark_of(number);
    call.group = group;
    rank.wrong += !trtar_host_pool_run(pool, kernel, &call, workers + 1, kThreads);
  }

  float term(uint32_t of_rank, uint32_t index) const { return (of_rank + 1) * (index + number); }

  Rank& rank;
  trtar_group group;
  trtar_host_pool* pool;
  uint32_t number;
  // The first is alike on every rank.
  std::mt19937 &agreed, &mine;
};
