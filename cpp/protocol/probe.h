// The first kernel of the self-test at set-up. It stores to every rank and loads from it, as the
// collectives do, and the host then checks each word.
#pragma once

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar {

TRTAR_FN void probe(const trtar_group& group) {
  for (uint32_t rank = thread(); rank < group.world_size; rank += threads()) {
    store_system(&group.controls[rank]->probes[group.rank], rank + 1);
    group.state->probes_read[rank] = load_system(&group.controls[rank]->owner);
  }
}

}  // namespace trtar
