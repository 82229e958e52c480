// Staging memory: plain buffers that peers write and read in turns, with a barrier between.
//
// A rank's staging has a place for each sender, in each of two banks that alternate by round. Peers
// write their terms to their places, and the owner writes its sums to its own. Weaker stores, and
// pinning it in L2, measured no faster.
#pragma once

#include "protocol/barrier.h"
#include "protocol/call.h"

namespace trtar {

// Offset `at` of the place of `rank`, in the staging of the rank `distance` places on.
template <typename Call>
TRTAR_FN Packet* staged(const Call& call, uint32_t distance, uint32_t round, uint32_t rank,
                        uint32_t at) {
  const trtar_group& group = call.args.group;
  const uint32_t place = rank * TRTAR_STAGE_BANKS + round % TRTAR_STAGE_BANKS;
  return static_cast<Packet*>(group.stage[distance]) + (place * group.stage_place_packets + at);
}

// Once a term has been read, it need never be written back from L2. Host memory is not held there.
template <typename Call>
TRTAR_FN void discard_term(const Call& call, uint32_t round, uint32_t distance, uint32_t at) {
  if (!call.args.group.in_host_memory) discard(staged(call, 0, round, call.rank_at(distance), at));
}

// Runs `load` and then `store` over this block's share of the span, in batches that keep about
// eight loads in flight for each thread.
template <typename Call, typename Load, typename Store>
TRTAR_FN void each_batch(const Call& call, Load load, Store store) {
  constexpr uint32_t kBatch = TRTAR_MAX_RANKS / Call::kWidth;
  const uint32_t tile = call.args.span / call.workers();
  const uint32_t within = thread() % kWarpThreads;
  TRTAR_NO_UNROLL
  for (uint32_t first = (thread() - within) * kBatch + within; first < tile;
       first += threads() * kBatch) {
    const uint32_t at = call.worker() * tile + first;
    Packet rows[kBatch][Call::kWidth];
    TRTAR_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) load(at + i * kWarpThreads, rows[i]);
    TRTAR_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) store(at + i * kWarpThreads, rows[i]);
  }
}

// Runs two-shot's scatter, reduce and gather as a pipeline, each one round behind the last, so that
// one barrier a step serves all three. In host memory, letting every other block gather before it
// scatters measured no faster.
//
// Two banks are enough, because a step overwrites only what was read in the step before, and a
// barrier lies between. The next call needs no opening barrier. It writes terms after this call's
// last barrier, by which all terms have been read. It writes sums after its own first barrier,
// which a peer reaches only once it has finished this call. Barriers join only equal blocks, but a
// kernel ends only when all its workers have passed their last, so this holds for any next grid.
template <typename Call, typename Phases>
TRTAR_FN void run_pipeline(Call& call, Phases phases) {
  const uint32_t rounds = call.args.rounds;
  Barrier barrier(call);

  for (uint32_t step = 0; step < rounds + 2; ++step) {
    if (step > 0) barrier.sync();
    if (step == rounds) pdl_trigger();
    if (step >= 1 && step <= rounds) phases.reduce(step - 1);
    if (step < rounds) phases.scatter(step);
    if (step >= 2) phases.gather(step - 2);
  }
}

}  // namespace trtar
