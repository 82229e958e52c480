/* A CUDA driver and NVML with four GPUs, in two NVLink pairs, and the flaws that FAKE_DRIVER_FLAW
 * names. Of all kernels they run only the self-test's and the progress mark. Under
 * FAKE_DRIVER_CALLS they have an H100's multiprocessors, and an all-reduce logs its grid and
 * compares headers. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi/launch.h"

enum { PROBE = 2, MARK_PROGRESS = 3, ALL_REDUCE = 4, STAGED = 5 };
enum { MULTIPROCESSORS = 16, MPS_ENABLED = 133 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

static int has(const char* flaw) { return strstr(getenv("FAKE_DRIVER_FLAW"), flaw) != NULL; }

/* The GPU at that place of CUDA_VISIBLE_DEVICES, by number or as GPU-0N. Past the end, -1. */
static int visible(int index) {
  const char* entry = getenv("CUDA_VISIBLE_DEVICES");
  for (; index > 0; --index) {
    if (!(entry = strchr(entry, ','))) return -1;
    ++entry;
  }
  return atoi(entry + strspn(entry, "GPU-"));
}

/* A context is its GPU plus one. */
static _Thread_local intptr_t context;

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define GIVES(name, type, value) \
  int name(type* result) {       \
    *result = (value);           \
    return 0;                    \
  }

GIVES(cuDriverGetVersion, int, has("old") ? 11080 : 99000)
GIVES(cuDeviceGetName, char, 'G')
GIVES(cuDeviceCanAccessPeer, int, !has("isolated"))
GIVES(cuCtxGetCurrent, intptr_t, context)
GIVES(cuModuleLoadData, intptr_t, 1)
GIVES(cuFuncGetAttribute, int, 90)
GIVES(cuMemGetAllocationGranularity, size_t, 2 << 20)
GIVES(cuStreamCreate, intptr_t, 1)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamGetCaptureInfo_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuMemGetInfo_v2)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeHost)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(nvmlShutdown)

int cuInit(void) {
  if (has("stuck")) sleep(60);
  return has("empty") ? 100 : 0;
}
int cuGetErrorString(int error, const char** text) { return *text = error ? "no device" : "", 0; }
int cuDeviceGet(int* gpu, int index) { return *gpu = visible(index), 0; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return *uuid = (char)gpu, 0; }
int cuDeviceGetAttribute(int* value, int which) {
  if (which == MULTIPROCESSORS && getenv("FAKE_DRIVER_CALLS")) return *value = 132, 0;
  return *value = which == MPS_ENABLED ? 0 : 9, 0;
}
int cuDeviceGetP2PAttribute(int* value, int which, int a, int b) {
  return *value = which && a / 2 == b / 2, 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* retained, int gpu) { return *retained = gpu + 1, 0; }
int cuCtxPushCurrent_v2(intptr_t pushed) { return context = pushed, 0; }
int cuCtxPopCurrent_v2(void) { return context = 0, 0; }
int cuCtxGetDevice(int* gpu) { return *gpu = context - 1, 0; }
int cuStreamGetCtx(intptr_t stream, intptr_t* of) { return (void)stream, *of = context, 0; }
int cuCtxGetId(intptr_t of, intptr_t* id) { return *id = of, 0; }
int cuMemsetD8Async(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), 0; }
int cuMemcpyAsync(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

int cuDeviceGetCount(int* count) {
  for (*count = 0; visible(*count) >= 0;) ++*count;
  return 0;
}

int cuMemAlloc_v2(void** memory, size_t bytes) { return *memory = calloc(1, bytes), 0; }
int cuMemHostAlloc(void** memory, size_t bytes) { return cuMemAlloc_v2(memory, bytes); }

/* A handle to shared GPU memory is the descriptor of a memfd. */
int cuMemCreate(intptr_t* handle, size_t bytes) {
  return *handle = memfd_create("fake", MFD_CLOEXEC), ftruncate(*handle, bytes);
}
int cuMemExportToShareableHandle(int* descriptor, intptr_t handle) {
  return has("no-export") ? NOT_SUPPORTED : (*descriptor = dup(handle), 0);
}
int cuMemImportFromShareableHandle(intptr_t* handle, intptr_t descriptor) {
  return has("no-import") && context == 2 ? INVALID_VALUE : (*handle = dup(descriptor), 0);
}
int cuMemRelease(intptr_t handle) { return close(handle); }
int cuMemAddressReserve(void** memory, size_t bytes) {
  return *memory = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0;
}
int cuMemMap(void* memory, size_t bytes, off_t offset, intptr_t handle) {
  return mmap(memory, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle, offset) !=
         memory;
}
int cuMemAddressFree(void* memory, size_t bytes) { return munmap(memory, bytes); }

int cuMemHostRegister_v2(void) { return has("no-pin") && context == 2 ? OUT_OF_MEMORY : 0; }
int cuMemHostGetDevicePointer_v2(void** on_gpu, void* on_host) { return *on_gpu = on_host, 0; }
int cuPointerGetAttribute(void** on_host, int which, void* on_gpu) {
  return *on_host = on_gpu, !which;
}

int nvmlInit_v2(void) { return has("no-nvml"); }
int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* gpu) { return *gpu = uuid[5] - '0', 0; }
int nvmlDeviceGetP2PStatus(intptr_t a, intptr_t b, int which, int* status) {
  return *status = !(which == 2 && a / 2 == b / 2), 0;
}

int cuModuleGetFunction(intptr_t* function, void* module, const char* name) {
  *function = !strcmp(name, "trtar_probe")                        ? PROBE
              : !strcmp(name, "trtar_mark_progress")              ? MARK_PROGRESS
              : strstr(name, "shot_") || strstr(name, "pairwise") ? ALL_REDUCE
              : strstr(name, "trtar_staged")                      ? STAGED
                                                                  : 1;
  return !module;
}

/* The flaws of peer memory spare host memory. */
static int has_in(const trtar_group* group, const char* flaw) {
  return !group->in_host_memory && has(flaw);
}

static void barrier(const trtar_group* group) {
  const uint64_t reached = ++group->state->barriers_reached[0];
  for (uint32_t rank = 0; rank < group->world_size; ++rank) {
    __atomic_store_n(&group->controls[rank]->barriers[0][0][group->rank], reached,
                     __ATOMIC_RELEASE);
  }
  for (uint32_t rank = 0; rank < group->world_size; ++rank) {
    while (__atomic_load_n(&group->own->barriers[0][0][rank], __ATOMIC_ACQUIRE) < reached)
      usleep(100);
  }
}

static int is_self_test(const trtar_call_args* call) {
  return call->input == call->output && call->bytes == call->group.world_size * 2048 &&
         (((const uint32_t*)call->input)[call->group.rank] & 0xff00ff00) == 0x3c003c00;
}

/* All ranks but one have zero in each word of the self-test, so an OR is the sum. */
static void sum_self_test(const trtar_call_args* call, int reads_peers) {
  const trtar_group* group = &call->group;
  uint32_t* words = call->output;
  memcpy(group->stage[0], words, call->bytes);
  barrier(group);
  for (uint32_t distance = 1; distance < group->world_size; ++distance) {
    for (size_t i = 0; i < call->bytes / 4; ++i) words[i] |= ((uint32_t*)group->stage[distance])[i];
  }
  barrier(group);
  words[0] += reads_peers && group->rank == 1 && has_in(group, "garbling");
}

static void probe(const trtar_group* group) {
  fprintf(stderr, "probing from GPU %d\n", (int)context - 1);
  for (uint32_t rank = 0; rank < group->world_size; ++rank) {
    if (!has_in(group, "lossy")) group->controls[rank]->probes[group->rank] = rank + 1;
    const int is_unreadable = rank != group->rank && has_in(group, "unreadable");
    group->state->probes_read[rank] = is_unreadable ? ~0u : group->controls[rank]->owner;
  }
}

/* Waits for every rank's signature, and reports one that differs. */
static void compare_headers(const trtar_call_args* call) {
  const trtar_group* group = &call->group;
  const uint64_t epoch = group->state->started / TRTAR_CALL_WEIGHT, *ours = call->signature.words;
  group->state->started += TRTAR_CALL_WEIGHT;
  for (uint32_t rank = 0; rank < group->world_size; ++rank) {
    trtar_header* header = &group->controls[rank]->headers[epoch % 2][group->rank];
    memcpy(header->signature, ours, sizeof header->signature);
    __atomic_store_n(&header->addresses.first, epoch + 1, __ATOMIC_RELEASE);
  }
  for (uint32_t rank = 0; rank < group->world_size && !group->report->fault; ++rank) {
    const trtar_header* header = &group->own->headers[epoch % 2][rank];
    while (__atomic_load_n(&header->addresses.first, __ATOMIC_ACQUIRE) != epoch + 1) usleep(100);
    trtar_signature theirs;
    memcpy(&theirs, header->signature, sizeof theirs);
    if (memcmp(&theirs, ours, sizeof theirs) == 0) continue;
    *group->report = (trtar_report){0, 0, 1u << rank, epoch, call->signature, theirs};
    __atomic_store_n(&group->report->fault, TRTAR_FAULT_MISMATCH, __ATOMIC_RELEASE);
  }
}

/* `config` starts with the three dimensions of the grid, and then those of a block. */
int cuLaunchKernelEx(const unsigned* config, intptr_t function, trtar_group** args) {
  if (function >= ALL_REDUCE && is_self_test((const void*)args[0])) {
    sum_self_test((const void*)args[0], function == STAGED);
  } else if (function == ALL_REDUCE && getenv("FAKE_DRIVER_CALLS")) {
    fprintf(stderr, "a call of %u blocks of %u\n", config[0], config[3]);
    compare_headers((const void*)args[0]);
  }
  if (function == MARK_PROGRESS) {
    const trtar_progress_args* mark = (const void*)args[0];
    *mark->progress = (trtar_progress){++*mark->count, mark->signature, 0};
  }
  if (function == PROBE) probe(args[0]);
  return 0;
}
