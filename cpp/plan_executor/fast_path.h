// A fast-path call of a plan: nothing but Lamport buffer passes between its blocks, and a thread
// has one column. Its time would go to working out addresses, so that is done while the predecessor
// still runs. A rank whose tensors are misaligned takes part through plan.h.
#pragma once

#include "plan_executor/reduce_copy.h"

namespace trtar {

template <typename T>
struct FastPlan {
  static constexpr bool kHasOnePass = false;

  struct Shared {
    Bases bases;
    trtar_plan_step steps[TRTAR_FAST_PLAN_STEPS];  // from one column to another
    Place places[TRTAR_FAST_PLAN_OPERANDS];
  };

  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_plan_args& args) {
    Shared& shared = block_shared<Shared>();
    const trtar_plan_block code = args.code[call.worker() % args.blocks];
    find_bases(call, shared.bases, [](uint32_t, Packet*&, Packet*&) {});
    const Slice slice(args, shared.bases, false, call.worker(), 0);
    TRTAR_NO_UNROLL
    for (uint32_t i = thread(); i < code.operand_count; i += threads())
      shared.places[i] = slice.place(code.operands[i]);
    // From the last thread down, so that these loads fly beside those.
    TRTAR_NO_UNROLL
    for (uint32_t i = threads() - 1 - thread(); i < code.step_count; i += threads()) {
      trtar_plan_step step = code.steps[i];
      step.from = slice.cut(step.from), step.to = slice.cut(step.to);
      shared.steps[i] = step;
    }
    block_sync();
    call.begin();

    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < code.step_count; ++i) {
      const trtar_plan_step step = shared.steps[i];
      move<T, true>(call, step, step.from, step.to,
                    [&](uint32_t which) { return shared.places[step.first_operand + which]; });
    }
  }
};

}  // namespace trtar
