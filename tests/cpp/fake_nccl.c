/* An NCCL for fake_driver.c, whose GPU memory is the host's. A call sums through a file in
 * FAKE_NCCL_FOLDER, and returns when all ranks have made it or it is aborted. */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FLOAT16 = 6, MAX_RANKS = 4, MAX_COUNT = 4 << 20, FAILED = 2 };

typedef struct {
  char path[128];
} Id;

typedef struct {
  atomic_int arrivals;
  float terms[MAX_RANKS][MAX_COUNT];
} Table;

typedef struct {
  Table* table;
  int rank, ranks, barriers;
  atomic_int aborted;
} Comm;

static int meet(Comm* comm) {
  ++comm->table->arrivals;
  for (++comm->barriers; comm->table->arrivals < comm->barriers * comm->ranks; usleep(100)) {
    if (comm->aborted) return FAILED;
  }
  return 0;
}

int ncclGetVersion(int* version) { return *version = 29999, 0; }
const char* ncclGetErrorString(void) { return "fake failure"; }
int ncclCommGetAsyncError(Comm* comm, int* status) { return *status = comm->aborted, 0; }
int ncclCommAbort(Comm* comm) { return atomic_exchange(&comm->aborted, 1); }
int ncclCommDestroy(Comm* comm) { return ncclCommAbort(comm); }

int ncclGetUniqueId(Id* id) {
  snprintf(id->path, sizeof id->path, "%s/XXXXXX", getenv("FAKE_NCCL_FOLDER"));
  return ftruncate(mkstemp(id->path), sizeof(Table));
}

int ncclCommInitRank(Comm** comm, int ranks, Id id, int rank) {
  Table* table =
      mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, open(id.path, O_RDWR), 0);
  *comm = memcpy(malloc(sizeof **comm), &(Comm){table, rank, ranks, 0, 0}, sizeof **comm);
  return meet(*comm);
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int operation,
                  Comm* comm) {
  float (*terms)[MAX_COUNT] = comm->table->terms;
  for (size_t i = 0; i < count; ++i) {
    terms[comm->rank][i] =
        type == FLOAT16 ? (float)((const _Float16*)input)[i] : ((const float*)input)[i];
  }
  if (operation != 0 || meet(comm)) return FAILED;
  for (size_t i = 0; i < count; ++i) {
    float sum = terms[0][i];
    for (int rank = 1; rank < comm->ranks; ++rank) sum += terms[rank][i];
    if (type == FLOAT16) {
      ((_Float16*)output)[i] = (_Float16)sum;
    } else {
      ((float*)output)[i] = sum;
    }
  }
  return meet(comm);
}
