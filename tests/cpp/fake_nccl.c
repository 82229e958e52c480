/* A non-blocking NCCL for fake_driver.c, whose GPU memory is the host's. A thread carries each call
 * out through a file in FAKE_NCCL_FOLDER, and ends when all ranks have made it or it is aborted.
 * Whatever NCCL forbids ends the process. Under FAKE_NCCL_STALLS, set-up never ends. Under
 * FAKE_NCCL_CANNOT_CONNECT it does, and the first all-reduce fails. */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { BYTE = 1, FLOAT16 = 6, MAX_RANKS = 4, MAX_COUNT = 4 << 20, FAILED = 2, IN_PROGRESS = 7 };

typedef struct {
  char path[128];
} Id;

typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking;
} Config;

typedef struct {
  atomic_int arrivals;
  float terms[MAX_RANKS][MAX_COUNT];
} Table;

typedef struct {
  enum { JOIN, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, SEND, RECEIVE } kind;
  const char* input;
  char* output;
  size_t count;
  int type, peer;
} Call;

typedef struct {
  Table* table;
  int rank, ranks, barriers, queued;
  atomic_int status, aborted, callers;
  pthread_t worker;
  Call calls[64];
} Comm;

static int meet(Comm* comm) {
  ++comm->table->arrivals;
  for (++comm->barriers; comm->table->arrivals < comm->barriers * comm->ranks; usleep(100)) {
    if (comm->aborted) return FAILED;
  }
  return 0;
}

static size_t bytes_of(const Call* call) {
  return call->count * (call->type == BYTE ? 1 : call->type == FLOAT16 ? 2 : 4);
}

/* Sums `call->count` of all ranks' `total` elements, from `first` on. */
static int sum(Comm* comm, const Call* call, size_t total, size_t first) {
  if (total > MAX_COUNT) return meet(comm); /* Only a warm-up, whose sum nobody reads. */
  float (*terms)[MAX_COUNT] = comm->table->terms;
  for (size_t i = 0; i < total; ++i) {
    terms[comm->rank][i] = call->type == FLOAT16 ? (float)((const _Float16*)call->input)[i]
                                                 : ((const float*)call->input)[i];
  }
  if (meet(comm)) return FAILED;
  for (size_t i = 0; i < call->count; ++i) {
    float sum = terms[0][first + i];
    for (int rank = 1; rank < comm->ranks; ++rank) sum += terms[rank][first + i];
    if (call->type == FLOAT16) {
      ((_Float16*)call->output)[i] = (_Float16)sum;
    } else {
      ((float*)call->output)[i] = sum;
    }
  }
  return meet(comm);
}

static int gather(Comm* comm, const Call* call) {
  const size_t bytes = bytes_of(call);
  memcpy(comm->table->terms[comm->rank], call->input, bytes);
  if (meet(comm)) return FAILED;
  for (int rank = 0; rank < comm->ranks; ++rank)
    memcpy(call->output + rank * bytes, comm->table->terms[rank], bytes);
  return meet(comm);
}

/* A group's messages are small and of one size, and come as a send and a receive for each peer. */
static int exchange(Comm* comm) {
  for (unsigned kind = SEND; kind <= RECEIVE; ++kind) {
    for (int i = 0; i < comm->queued; ++i) {
      const Call* call = &comm->calls[i];
      const size_t bytes = bytes_of(call), row = i / (2 * comm->ranks) * comm->ranks;
      if (call->kind != kind) continue;
      if (kind == SEND) {
        memcpy((char*)comm->table->terms[comm->rank] + (row + call->peer) * bytes, call->input,
               bytes);
      } else {
        memcpy(call->output, (char*)comm->table->terms[call->peer] + (row + comm->rank) * bytes,
               bytes);
      }
    }
    if (meet(comm)) return FAILED;
  }
  return 0;
}

static void* work(void* of) {
  Comm* comm = of;
  int status = comm->calls[0].kind == SEND ? exchange(comm) : 0;
  for (const Call* call = comm->calls; call < comm->calls + comm->queued && !status; ++call) {
    const size_t count = call->count;
    if (call->kind == JOIN) status = meet(comm);
    if (call->kind == ALL_REDUCE) status = sum(comm, call, count, 0);
    if (call->kind == REDUCE_SCATTER)
      status = sum(comm, call, comm->ranks * count, comm->rank * count);
    if (call->kind == ALL_GATHER) status = gather(comm, call);
  }
  comm->queued = 0;
  comm->status = status;
  return NULL;
}

static _Thread_local struct {
  int open;
  Comm* comm;
} group;

static int start(Comm* comm) {
  if (comm->worker) pthread_join(comm->worker, NULL);
  comm->status = IN_PROGRESS;
  CHECK(pthread_create(&comm->worker, NULL, work, comm) == 0);
  return IN_PROGRESS;
}

/* Stays inside the call for a moment. An abort that does not wait for other threads to leave NCCL
 * is then likely to hit one, which fails the check. */
static int while_in_use(Comm* comm, int status) {
  ++comm->callers;
  usleep(50);
  CHECK(!comm->aborted);
  --comm->callers;
  return status;
}

static int submit(Comm* comm, Call call) {
  CHECK(comm->status == 0 && comm->queued < 64);
  comm->calls[comm->queued++] = call;
  group.comm = comm;
  return while_in_use(comm, group.open ? 0 : start(comm));
}

int ncclGetVersion(int* version) { return *version = 29999, 0; }
const char* ncclGetErrorString(void) { return "fake failure"; }
int ncclGroupStart(void) { return group.open = 1, group.comm = NULL, 0; }
int ncclGroupEnd(void) { return group.open = 0, group.comm ? start(group.comm) : 0; }

int ncclCommGetAsyncError(Comm* comm, int* status) {
  return *status = comm->status, while_in_use(comm, 0);
}

int ncclCommAbort(Comm* comm) {
  CHECK(!atomic_exchange(&comm->aborted, 1) && comm->callers == 0);
  return pthread_join(comm->worker, NULL);
}

int ncclCommDestroy(Comm* comm) { return ncclCommAbort(comm); }

int ncclGetUniqueId(Id* id) {
  snprintf(id->path, sizeof id->path, "%s/XXXXXX", getenv("FAKE_NCCL_FOLDER"));
  return ftruncate(mkstemp(id->path), sizeof(Table));
}

int ncclCommInitRankConfig(Comm** comm, int ranks, Id id, int rank, const Config* config) {
  CHECK(config->magic == 0xcafebeef && config->blocking == 0);
  *comm = calloc(1, sizeof **comm);
  (*comm)->table =
      mmap(NULL, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, open(id.path, O_RDWR), 0);
  (*comm)->rank = rank;
  (*comm)->ranks = ranks + (getenv("FAKE_NCCL_STALLS") != NULL);
  return submit(*comm, (Call){.kind = JOIN});
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int operation, Comm* comm) {
  CHECK(operation == 0);
  if (getenv("FAKE_NCCL_CANNOT_CONNECT")) return FAILED;
  return submit(comm, (Call){ALL_REDUCE, from, to, count, type, 0});
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int operation,
                      Comm* comm) {
  CHECK(operation == 0);
  return submit(comm, (Call){REDUCE_SCATTER, from, to, count, type, 0});
}

int ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm) {
  return submit(comm, (Call){ALL_GATHER, from, to, count, type, 0});
}

int ncclSend(const void* from, size_t count, int type, int peer, Comm* comm) {
  return submit(comm, (Call){SEND, from, NULL, count, type, peer});
}

int ncclRecv(void* to, size_t count, int type, int peer, Comm* comm) {
  return submit(comm, (Call){RECEIVE, NULL, to, count, type, peer});
}
