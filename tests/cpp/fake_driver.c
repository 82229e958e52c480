/* A CUDA driver with two GPUs that run nothing, and the flaw that FAKE_DRIVER_FLAW names. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static int has(const char* flaw) { return strcmp(getenv("FAKE_DRIVER_FLAW"), flaw) == 0; }

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define GIVES(name, type, value) \
  int name(type* result) {       \
    *result = (value);           \
    return 0;                    \
  }

GIVES(cuDriverGetVersion, int, has("old") ? 11080 : 99000)
GIVES(cuDeviceGetCount, int, 2)
GIVES(cuDeviceGetName, char, 'G')
GIVES(cuDeviceGetAttribute, int, 9)
GIVES(cuDeviceCanAccessPeer, int, !has("isolated"))
GIVES(cuDevicePrimaryCtxRetain, intptr_t, 1)
GIVES(cuCtxGetCurrent, intptr_t, 1)
GIVES(cuModuleLoadData, intptr_t, 1)
GIVES(cuModuleGetFunction, intptr_t, 1)
GIVES(cuFuncGetAttribute, int, 90)
GIVES(cuStreamCreate, intptr_t, 1)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxEnablePeerAccess)
SUCCEEDS(cuCtxGetId)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuMemcpyAsync)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeHost)
SUCCEEDS(cuLaunchKernelEx)

int cuInit(void) { return has("empty") ? 100 : 0; }
int cuGetErrorString(int error, const char** text) { return *text = error ? "no device" : "", 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return *uuid = (char)device, 0; }
int cuMemAlloc_v2(void** memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuMemHostAlloc(void** memory, size_t bytes) { return cuMemAlloc_v2(memory, bytes); }
