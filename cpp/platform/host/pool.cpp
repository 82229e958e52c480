// What runs one host stream's kernels.
#include <new>

#include "abi/host.h"
#include "platform/host/fibers.h"
#include "platform/host/threads.h"

using trtar::host::Fibers;
using trtar::host::Threads;

#ifdef __SANITIZE_THREAD__
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

// With a dozen threads a rank, most of a call's time goes on switching between them. So only the
// checks that look for races within a rank take threads.
struct trtar_host_pool {
  explicit trtar_host_pool(uint64_t chaos_seed)
      : looks_for_races(kIsSanitized || chaos_seed != 0), threads(chaos_seed) {}

  const bool looks_for_races;
  Threads threads;
  Fibers fibers;
};

void trtar::host::yield() { Fibers::active ? Fibers::active->suspend() : void(sched_yield()); }

trtar_host_pool* trtar_host_pool_create(uint64_t chaos_seed) try {
  return new trtar_host_pool(chaos_seed);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void trtar_host_pool_destroy(trtar_host_pool* pool) { delete pool; }

bool trtar_host_pool_run(trtar_host_pool* pool, trtar_host_kernel kernel, const void* args,
                         uint32_t blocks, uint32_t threads) try {
  pool->looks_for_races ? pool->threads.run(kernel, args, blocks, threads)
                        : pool->fibers.run(kernel, args, blocks, threads);
  return true;
} catch (const std::exception&) {
  return false;
}
