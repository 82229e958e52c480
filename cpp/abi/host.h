// The host device, which runs a kernel on the CPU.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct trtar_host_pool trtar_host_pool;

// A seed other than 0 turns on the chaos of platform/host/chaos.h.
trtar_host_pool* trtar_host_pool_create(uint64_t chaos_seed);
void trtar_host_pool_destroy(trtar_host_pool* pool);

// Returns when the kernel has ended, or false at once if its threads could not be started.
bool trtar_host_pool_run(trtar_host_pool* pool, trtar_host_kernel kernel, const void* args,
                         uint32_t blocks, uint32_t threads);

#ifdef __cplusplus
}
#endif
