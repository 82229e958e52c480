// The harness's inputs, and its checks of the outputs. An input is a hash of a seed, the rank and
// the index, so a check can draw it again. All of this runs on the default stream.
#pragma once

#include <cstdint>

#include "contender.h"

// Fills tensor `source` of every rank with terms times `magnitude`, and the other tensors with
// NaNs. A norm also gets its residual and weight. Waits for all that.
void draw_inputs(const Contender& contender, uint64_t seed, int source, float magnitude);

// Fills float16 values with plus or minus `magnitude`.
void draw_signs(void* to, size_t count, uint64_t seed, int rank, float magnitude);

// Calls of which the first sums the terms times `magnitude`. Each later sum is `gain` times the
// output before it.
struct Chain {
  uint64_t seed;
  float magnitude, gain;
  int calls;
};

// These count the wrong elements of tensor `output`, on all ranks.
uint64_t wrong_after_chain(const Contender& contender, int output, const Chain& chain);
uint64_t wrong_after_exchange(const Contender& contender, int output, uint64_t seed);
uint64_t wrong_sums_of_tensor(const Contender& contender, int output, int input);
