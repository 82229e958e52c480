/* A CUDA driver with four GPUs, in two NVLink pairs, and the flaw that FAKE_DRIVER_FLAW names. Of
 * all kernels they run only the probe and the progress mark. Under FAKE_DRIVER_CALLS they have
 * an H100's multiprocessors, and an all-reduce logs its grid and compares headers. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <unistd.h>

#include "abi/launch.h"

enum { PROBE = 2, MARK_PROGRESS = 3, ALL_REDUCE = 4, MULTIPROCESSORS = 16, MPS_ENABLED = 133 };

static int has(const char* flaw) { return strcmp(getenv("FAKE_DRIVER_FLAW"), flaw) == 0; }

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
GIVES(cuStreamCreate, intptr_t, 1)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxEnablePeerAccess)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamGetCaptureInfo_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuMemGetInfo_v2)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeHost)
SUCCEEDS(cuIpcCloseMemHandle)

int cuInit(void) { return has("empty") ? 100 : 0; }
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
int cuStreamGetCtx(intptr_t stream, intptr_t* of) { return (void)stream, *of = context, 0; }
int cuCtxGetId(intptr_t of, intptr_t* id) { return *id = of, 0; }
int cuMemsetD8Async(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), 0; }
int cuMemcpyAsync(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

int cuDeviceGetCount(int* count) {
  for (*count = 0; visible(*count) >= 0;) ++*count;
  return 0;
}

/* A shared segment, whose first page holds its id. */
int cuMemAlloc_v2(char** memory, size_t bytes) {
  int id = shmget(IPC_PRIVATE, 4096 + bytes, 0600);
  *memory = (char*)memcpy(shmat(id, NULL, 0), &id, sizeof id) + 4096;
  return shmctl(id, IPC_RMID, NULL);
}

typedef struct {
  int id, rest[15];
} Handle;

int cuMemHostAlloc(char** memory, size_t bytes) { return cuMemAlloc_v2(memory, bytes); }
int cuIpcGetMemHandle(Handle* handle, char* memory) {
  return memcpy(handle, memory - 4096, sizeof *handle), 0;
}

int cuIpcOpenMemHandle_v2(char** memory, Handle handle) {
  return *memory = (char*)shmat(handle.id, NULL, 0) + 4096, has("no-ipc");
}

int cuModuleGetFunction(intptr_t* function, void* module, const char* name) {
  *function = !strcmp(name, "trtar_probe")           ? PROBE
              : !strcmp(name, "trtar_mark_progress") ? MARK_PROGRESS
              : strstr(name, "shot_")                ? ALL_REDUCE
                                                     : 1;
  return !module;
}

/* Waits for every rank's signature, and reports one that differs. */
static void compare_headers(const trtar_call_args* call) {
  const trtar_group* group = &call->group;
  const uint64_t epoch = group->own->started / TRTAR_CALL_WEIGHT, *ours = call->signature.words;
  group->own->started += TRTAR_CALL_WEIGHT;
  for (uint32_t rank = 0; rank < group->world_size; ++rank) {
    trtar_header* header = &group->controls[rank]->headers[epoch % 2][group->rank];
    header->signature = (trtar_pair){ours[0], ours[1]};
    __atomic_store_n(&header->addresses.first, epoch + 1, __ATOMIC_RELEASE);
  }
  for (uint32_t rank = 0; rank < group->world_size && !group->report->fault; ++rank) {
    const trtar_header* header = &group->own->headers[epoch % 2][rank];
    while (__atomic_load_n(&header->addresses.first, __ATOMIC_ACQUIRE) != epoch + 1) usleep(100);
    const trtar_signature theirs = {{header->signature.first, header->signature.second}};
    if (memcmp(&theirs, ours, sizeof theirs) == 0) continue;
    *group->report = (trtar_report){0, 0, 1u << rank, epoch, call->signature, theirs};
    __atomic_store_n(&group->report->fault, TRTAR_FAULT_MISMATCH, __ATOMIC_RELEASE);
  }
}

/* `config` starts with the three dimensions of the grid, and then those of a block. */
int cuLaunchKernelEx(const unsigned* config, intptr_t function, trtar_group** args) {
  if (function == ALL_REDUCE && getenv("FAKE_DRIVER_CALLS")) {
    fprintf(stderr, "a call of %u blocks of %u\n", config[0], config[3]);
    compare_headers((const void*)args[0]);
  }
  if (function == MARK_PROGRESS) {
    const trtar_progress_args* mark = (const void*)args[0];
    *mark->progress = (trtar_progress){++*mark->count, mark->signature, 0};
  }
  if (function != PROBE || has("lossy")) return !config;
  fprintf(stderr, "probing from GPU %d\n", (int)context - 1);
  for (uint32_t rank = 0; rank < args[0]->world_size; ++rank) {
    args[0]->controls[rank]->probes[args[0]->rank] = rank + 1;
  }
  return 0;
}
