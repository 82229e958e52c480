// The start-up self-test's half on the device: a store to every rank, made as the collectives do.
#pragma once

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar {

TRTAR_FN void probe(const trtar_group& group) {
  for (uint32_t rank = thread(); rank < group.world_size; rank += threads()) {
    store_system(&group.controls[rank]->probes[group.rank], rank + 1);
  }
}

}  // namespace trtar
