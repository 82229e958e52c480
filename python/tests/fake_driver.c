/* The part of a CUDA driver that a Session uses. Its GPUs' memory is the host's, its only work is
 * copies and host functions, and it does that work within the call that enqueues it. So a graph's
 * launch blocks, as CUDA's may. FAKE_INIT is what cuInit returns. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719, INVALIDATED = 901 };
enum { MULTIPROCESSORS = 16, COMPUTE_MAJOR = 75 };

/* What the tests read, and the two flaws that they set. */
_Atomic long allocations, graphs, instantiations, captures, launches, copies, peer_copies;
_Atomic long frees_in_captures, failing_context, breaks_capture;

/* A context is its GPU plus one. */
static _Thread_local intptr_t contexts[16];
static _Thread_local int depth;

typedef struct {
  void (*function)(void*);
  void* argument;
} Graph;

typedef struct {
  intptr_t context;
  Graph* captured;
} Stream;

typedef struct Block {
  struct Block* next;
  char* start;
  size_t bytes;
  intptr_t context;
} Block;

static Block* blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* 0 for host memory, and for memory that has been freed. */
intptr_t context_of(const char* address) {
  intptr_t found = 0;
  pthread_mutex_lock(&lock);
  for (Block* it = blocks; it; it = it->next) {
    if (it->start <= address && address < it->start + it->bytes) found = it->context;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuDeviceGetUuid_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuMemPoolCreate)
SUCCEEDS(cuMemPoolDestroy)
SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuGraphUpload)
SUCCEEDS(cuStreamSynchronize)

int cuInit(void) { return getenv("FAKE_INIT") ? atoi(getenv("FAKE_INIT")) : 0; }
int cuDriverGetVersion(int* version) { return *version = 99000, 0; }
int cuGetErrorString(int error, const char** text) { return *text = error ? "a flaw" : "", 0; }
int cuDeviceGetCount(int* count) { return *count = 4, 0; }
int cuDeviceGet(int* gpu, int index) { return *gpu = index, 0; }
int cuDeviceGetAttribute(int* value, int which) {
  return *value = which == MULTIPROCESSORS || which == COMPUTE_MAJOR ? 9 : 0, 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* context, int gpu) { return *context = gpu + 1, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = contexts[depth], 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(void) { return depth ? (--depth, 0) : INVALID_CONTEXT; }
int cuMemHostAlloc(void** memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuMemFreeHost(void* memory) { return free(memory), 0; }
int cuStreamDestroy_v2(Stream* stream) { return free(stream), 0; }

int cuStreamCreate(Stream** stream) {
  *stream = calloc(1, sizeof **stream);
  return (*stream)->context = contexts[depth], 0;
}

int cuPointerGetAttribute(int* gpu, int which, const char* address) {
  return *gpu = context_of(address) - 1, *gpu < 0 || !which;
}

/* New memory is all NaN. */
int cuMemAllocFromPoolAsync(char** memory, size_t bytes) {
  Block* block = malloc(sizeof *block);
  *memory = memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
  pthread_mutex_lock(&lock);
  *block = (Block){blocks, *memory, bytes, contexts[depth]};
  blocks = block;
  pthread_mutex_unlock(&lock);
  return ++allocations, 0;
}

int cuMemFreeAsync(char* memory, Stream* stream) {
  frees_in_captures += stream->captured != NULL;
  pthread_mutex_lock(&lock);
  Block** link = &blocks;
  while ((*link)->start != memory) link = &(*link)->next;
  Block* block = *link;
  *link = block->next;
  pthread_mutex_unlock(&lock);
  free(block);
  free(memory);
  return --allocations, 0;
}

/* No GPU has access to another's memory. */
int cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
  const intptr_t own = stream->context, ends[] = {context_of(to), context_of(from)};
  if ((ends[0] && ends[0] != own) || (ends[1] && ends[1] != own)) return INVALID_VALUE;
  return memcpy(to, from, bytes), ++copies, 0;
}

int cuMemcpyPeerAsync(char* to, intptr_t of_to, const char* from, intptr_t of_from, size_t bytes) {
  if (context_of(to) != of_to || context_of(from) != of_from) return INVALID_VALUE;
  return memcpy(to, from, bytes), ++peer_copies, 0;
}

/* CUDA_MEMCPY2D has a source and a target, and then the bytes of a row and the number of rows. */
typedef struct {
  size_t x, y, kind, host;
  char* device;
  size_t array, pitch;
} End;

int cuMemcpy2DAsync_v2(const End ends[2], Stream* stream) {
  const size_t bytes = ((const size_t*)&ends[2])[0], rows = ((const size_t*)&ends[2])[1];
  for (const End* it = ends; it < ends + 2; ++it) {
    const char* last = it->device + (rows - 1) * it->pitch + bytes - 1;
    if (it->pitch < bytes || context_of(last) != stream->context) return INVALID_VALUE;
  }
  for (size_t row = 0; row < rows; ++row) {
    memcpy(ends[1].device + row * ends[1].pitch, ends[0].device + row * ends[0].pitch, bytes);
  }
  return ++copies, 0;
}

int is_capturing(Stream* stream) { return stream->captured != NULL; }

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  if (stream->captured) return *stream->captured = (Graph){function, argument}, 0;
  return function(argument), 0;
}

int cuStreamBeginCapture_v2(Stream* stream) {
  return stream->captured = calloc(1, sizeof(Graph)), ++captures, 0;
}

int cuStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = stream->captured, stream->captured = NULL;
  return breaks_capture ? (free(*graph), INVALIDATED) : 0;
}

int cuGraphInstantiateWithFlags(Graph** runnable, const Graph* graph) {
  *runnable = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
  return ++graphs, ++instantiations, 0;
}

int cuGraphDestroy(Graph* graph) { return free(graph), 0; }
int cuGraphExecDestroy(Graph* graph) { return free(graph), --graphs, 0; }

int cuGraphLaunch(const Graph* graph, Stream* stream) {
  if (contexts[depth] != stream->context) return INVALID_CONTEXT;
  if (failing_context == stream->context) return LAUNCH_FAILED;
  return ++launches, graph->function(graph->argument), 0;
}
