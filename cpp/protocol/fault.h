// How a call fails: the deadline, finding the silent rank, and telling the host and the peers.
// None of this runs in a call whose peers keep up.
#pragma once

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar {

// How long a stall diagnosis listens. Every living rank must get to run in it, even with eight of
// them time-slicing one GPU.
constexpr uint64_t kDiagnosisNs = 250'000'000;

// A check-in writes to every rank and reads host memory, and over PCIe a long wait is normal. So a
// wait stays quiet for this long, and a rank then checks in at most this often for each late peer.
constexpr uint64_t kCheckInNs = 2 << 20;

constexpr uint64_t kFailedBit = uint64_t{1} << TRTAR_FAILED_BIT;

TRTAR_FN uint64_t epoch_of(uint64_t counter) { return counter % kFailedBit / TRTAR_CALL_WEIGHT; }

// What this block found in `started` and in `overlap_check` (protocol/epoch.h).
struct alignas(16) Counters {
  uint64_t started, marks;
};

// They stay in shared memory, so that no register is held just for reporting a failure.
TRTAR_FN Counters& block_counters() { return block_shared<Counters>(); }

// Fails the group on this rank, for good. Only the first fault is kept.
TRTAR_FN void record_fault(const trtar_call_args& args, uint32_t fault, uint32_t culprits,
                           trtar_signature theirs = {}) {
  if (!claim_local(&args.group.state->failed)) return;
  add_local(&args.group.state->started, kFailedBit);
  trtar_report& report = *args.group.report;
  report.culprits = culprits;
  report.call = epoch_of(block_counters().started);
  report.ours = args.signature;
  report.theirs = theirs;
  fence_system();
  store_system(&report.fault, fault);
}

// Records the fault, and tells the peers, which would otherwise wait out the deadline and then
// blame this rank.
TRTAR_COLD void announce_fault(const trtar_call_args& args, uint32_t fault, uint32_t culprits) {
  const trtar_group& group = args.group;
  TRTAR_NO_UNROLL
  for (uint32_t i = 0; i < TRTAR_POLLED_LINES * TRTAR_MAX_RANKS; ++i) {
    const uint32_t line = i / TRTAR_MAX_RANKS, rank = i % TRTAR_MAX_RANKS;
    if (rank >= group.world_size) continue;
    store_system(&group.controls[rank]->fault_codes[line][group.rank],
                 afresh(fault) << TRTAR_MAX_RANKS | culprits);
  }
  record_fault(args, fault, culprits);
}

// Whether `peer` has announced a fault, as the line that this worker polls has it.
TRTAR_FN bool has_failed(const trtar_control& own, uint32_t worker, uint32_t peer) {
  return load_system(&own.fault_codes[worker % TRTAR_POLLED_LINES][peer]);
}

// Tells every rank that this one is alive and waits for `peer`, and looks for a peer's fault code
// or an abort. False if the group has failed.
TRTAR_FN bool check_in(const trtar_call_args& args, uint32_t peer) {
  const trtar_group& group = args.group;
  TRTAR_NO_UNROLL
  for (uint32_t rank = 0; rank < group.world_size; ++rank) {
    store_system(&group.controls[rank]->waits_for[group.rank][peer], 1u);
    if (uint32_t fault_code = load_system(&group.own->fault_codes[0][rank])) {
      record_fault(args, fault_code >> TRTAR_MAX_RANKS, fault_code % (1 << TRTAR_MAX_RANKS));
      return false;
    }
  }
  if (!load_system(&group.report->abort_requested)) return true;
  announce_fault(args, TRTAR_FAULT_ABORTED, 1 << group.rank);
  return false;
}

// The kernel that an abort launches on a side stream. Only a stalled call looks at the abort flag,
// so without this an idle rank would not tell its peers, and its graph replays would go on.
TRTAR_FN void spread_abort(const trtar_call_args& args) {
  if (thread() != 0 || load_system(&args.group.state->failed)) return;
  block_counters().started = load_system(&args.group.state->started);
  check_in(args, args.group.rank);
}

// The rank that this one waits for may itself be waiting. This follows the wait-for graph from
// `peer` to the ranks that wait for nobody, which are the ones that are dead or stuck.
TRTAR_FN uint32_t silent_ranks(const trtar_group& group, uint32_t peer) {
  uint32_t reached = 1 << peer, stalled = 0;
  TRTAR_NO_UNROLL
  for (uint32_t step = 0; step < TRTAR_MAX_RANKS * TRTAR_MAX_RANKS * group.world_size; ++step) {
    uint32_t waiter = step / TRTAR_MAX_RANKS % TRTAR_MAX_RANKS, awaited = step % TRTAR_MAX_RANKS;
    if (reached >> waiter & 1 && load_system(&group.own->waits_for[waiter][awaited])) {
      stalled |= 1 << waiter;
      reached |= 1 << awaited;
    }
  }
  uint32_t silent = reached & ~stalled;
  return silent ? silent : 1 << peer;
}

// A clock that stands still while this rank does not run, so that a job which is suspended and
// resumed blames nobody. Waiting threads read it many times a millisecond, so a long gap between
// two readings is time in which none ran. Its word holds the running time above the low bits of the
// real time at the last reading, both in ticks of 2^20 ns.
TRTAR_FN uint64_t running_ns(trtar_state& state) {
  constexpr uint32_t kBits = 20, kMask = (1 << kBits) - 1, kLongestGap = 256;
  const uint64_t word = load_system(&state.running_clock);
  const uint32_t tick = uint32_t(now_ns() >> kBits) & kMask, gap = (tick - uint32_t(word)) & kMask;
  const uint64_t running = (word | kMask) + 1 + (gap <= kLongestGap ? gap << kBits : 0);
  // A gap of -1 means that another thread has read the next tick, and stored it first.
  if (gap != 0 && gap != kMask)
    replace_local(&state.running_clock, word, running - (1 << kBits) + tick);
  return running;
}

// True for one of the threads that wait for `peer`, once in each interval.
TRTAR_FN bool claim_check_in(trtar_state& state, uint32_t peer, uint64_t now) {
  const uint64_t last = load_system(&state.checked_in_ns[peer]);
  return now >= last + kCheckInNs && replace_local(&state.checked_in_ns[peer], last, now);
}

// Checks a wait's deadline. Pass 0 for `since` at first, and then what this last returned. It
// returns 0 when it is time to give up.
TRTAR_FN uint64_t check_deadline(const trtar_call_args& args, uint32_t peer, uint64_t since) {
  trtar_state& state = *args.group.state;
  if (load_system(&state.failed)) return 0;
  const uint64_t now = running_ns(state);
  if (since == 0 || now < since) return now;
  // Thousands of threads may be waiting, so only the one that checks in goes on from here.
  if (now - since < kCheckInNs || !claim_check_in(state, peer, now)) return since;
  if (!check_in(args, peer)) return 0;
  if (now - since < args.group.timeout_ns) return since;

  // The deadline has passed, so diagnose the stall. A rank may have died while waiting, and its
  // entry would make it look alive. So one thread clears the wait-for graph, and the living ranks
  // write it again. All threads poll on meanwhile, so a peer that arrives at last is still served.
  const uint64_t began = load_system(&state.diagnosis_began_ns);
  if (began < since) {
    if (!replace_local(&state.diagnosis_began_ns, began, now)) return since;
    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < TRTAR_MAX_RANKS * TRTAR_MAX_RANKS; ++i) {
      store_system(&args.group.own->waits_for[i / TRTAR_MAX_RANKS][i % TRTAR_MAX_RANKS], 0u);
    }
    return since;
  }
  if (now < began + kDiagnosisNs) return since;
  announce_fault(args, TRTAR_FAULT_TIMEOUT, silent_ranks(args.group, peer));
  return 0;
}

// Inlined into every wait, the check would be a fifth of a kernel's code.
TRTAR_COLD uint64_t call_check_deadline(const trtar_call_args& args, uint32_t peer,
                                        uint64_t since) {
  return check_deadline(args, peer, since);
}

}  // namespace trtar
