// Staging memory: plain buffers that peers write and read in turns, with a barrier between.
//
// A rank's staging has a place for each sender, in each of two banks that alternate by round. Peers
// write their terms to their places. The owner writes its sums to its own two and to a last one in
// turn. Weaker stores, and pinning it in L2, measured no faster.
#pragma once

#include "protocol/barrier.h"
#include "protocol/batch.h"
#include "protocol/call.h"

namespace trtar {

// Offset `at` of a place in the staging of the rank `distance` places on.
template <typename Call>
TRTAR_FN Packet* staging_at(const Call& call, uint32_t distance, uint32_t place, uint32_t at) {
  const trtar_group& group = call.args.group;
  return static_cast<Packet*>(group.stage[distance]) + (place * group.stage_place_packets + at);
}

// Where `rank` writes for the rank `distance` places on.
template <typename Call>
TRTAR_FN Packet* staged(const Call& call, uint32_t distance, uint32_t round, uint32_t rank,
                        uint32_t at) {
  const uint32_t bank = afresh(round) % TRTAR_STAGE_BANKS;
  return staging_at(call, distance, rank * TRTAR_STAGE_BANKS + bank, at);
}

// Where the rank `distance` places on keeps its sums.
template <typename Call>
TRTAR_FN Packet* staged_sum(const Call& call, uint32_t distance, uint32_t round, uint32_t at) {
  const uint32_t bank = round % (TRTAR_STAGE_BANKS + 1);
  const uint32_t own = call.rank_at(distance) * TRTAR_STAGE_BANKS + bank;
  const uint32_t last = call.world_size() * TRTAR_STAGE_BANKS;
  return staging_at(call, distance, bank < TRTAR_STAGE_BANKS ? own : last, at);
}

// Once a term has been read, it need never be written back from L2. Host memory is not held there.
template <typename Call>
TRTAR_FN void discard_term(const Call& call, uint32_t round, uint32_t distance, uint32_t at) {
  if (!call.args.group.in_host_memory) discard(staged(call, 0, round, call.rank_at(distance), at));
}

// A codec's view of the staging in one round. The arguments are those of `staged` and `staged_sum`.
template <typename Codec, typename Call>
struct Staging {
  using Held = typename Codec::Held;

  TRTAR_FN void store(uint32_t distance, uint32_t rank, uint32_t at, const Held& held) const {
    if (call.healthy) Codec::store(slot(distance, rank, at), at, held);
  }

  TRTAR_FN void load_if(bool wanted, uint32_t distance, uint32_t rank, uint32_t at,
                        Held& held) const {
    Codec::load_if(wanted, slot(distance, rank, at), at, held);
  }

  TRTAR_FN void store_sum(uint32_t at, const Held& held) const {
    if (call.healthy) Codec::store(staged_sum(call, 0, round, Codec::slot_of(at)), at, held);
  }

  TRTAR_FN void load_sum_if(bool wanted, uint32_t distance, uint32_t at, Held& held) const {
    Codec::load_if(wanted, staged_sum(call, distance, round, Codec::slot_of(at)), at, held);
  }

  // Compression is for slow links, where the traffic of L2 does not count.
  TRTAR_FN void discard_terms(uint32_t at) const {
    if constexpr (Codec::kPackets == 1)
      call.each(1, [&](uint32_t distance) { discard_term(call, round, distance, at); });
  }

  TRTAR_FN Packet* slot(uint32_t distance, uint32_t rank, uint32_t at) const {
    return staged(call, distance, round, rank, Codec::slot_of(at));
  }

  const Call& call;
  uint32_t round;
};

// So that a user can tell which codec ran, in a replayed graph too.
template <typename Codec, typename Call>
TRTAR_FN void count_call(const Call& call) {
  if constexpr (Codec::kPackets > 1)
    if (call.worker() == 0 && thread() == 0) add_local(&(call.state.*Codec::kCounter), 1);
}

// Runs two-shot's scatter, reduce and gather as a pipeline, each one round behind the last, so that
// one barrier a step serves all three. A block gathers while that barrier is under way, which in
// host memory saves up to a tenth of the time.
//
// Two banks are enough for the terms, because a step overwrites only what was read in the step
// before, and a barrier lies between. Sums are read after a block has arrived at the barrier, so
// only the next one protects them, and they need three. The next call needs no opening barrier. It
// writes terms after this call's last barrier, by which all terms have been read. It writes sums
// after its own first barrier, which a peer reaches only once it has finished this call. Barriers
// join only equal blocks, but a kernel ends only when all its workers have passed their last, so
// this holds for any next grid.
template <typename Call, typename Phases>
TRTAR_FN void run_pipeline(Call& call, Phases phases) {
  const uint32_t rounds = call.args.rounds;
  Barrier barrier(call);

  for (uint32_t step = 0; step < rounds + 2; ++step) {
    if (step > 0) barrier.wait();
    if (step == rounds) pdl_trigger();
    if (step >= 1 && step <= rounds) phases.reduce(step - 1);
    if (step < rounds) phases.scatter(step);
    if (step <= rounds) barrier.arrive();
    if (step >= 2) phases.gather(step - 2);
  }
}

}  // namespace trtar
