// Runs before and after each call that is handed to NCCL, whose kernels have no deadline. A thread
// on the host keeps one by these marks.
#pragma once

#include "abi/launch.h"
#include "platform/platform.h"

namespace trtar {

TRTAR_FN void mark_progress(const trtar_progress_args& args) {
  if (thread() != 0) return;
  for (int i = 0; i < 2; ++i)
    store_system(&args.progress->latest.words[i], args.signature.words[i]);
  const uint64_t before = fetch_add_local(args.count, 1);
  if (before % 2 != args.ends) store_system(&args.progress->overlapped, uint64_t{1});
  store_system(&args.progress->marks, before + 1);
}

}  // namespace trtar
