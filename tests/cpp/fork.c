/* What the child of a fork may do with, and beside, its parent's communicators. */
#define _POSIX_C_SOURCE 200809L
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "trt_allreduce.h"

static trtar_comm* comms[2];

static void make_group(void) {
  const int devices[] = {TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST};
  const trtar_options options = {.struct_size = sizeof options, .workspace_bytes = 1 << 20};
  CHECK(trtar_comm_create_all(comms, devices, 2, &options) == TRTAR_OK);
}

static trtar_status reduce(int rank, float* x) {
  return trtar_all_reduce(comms[rank], x, x, 1, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL);
}

static void sum(void) {
  float x[2] = {1, 2};
  for (int rank = 0; rank < 2; ++rank) CHECK(reduce(rank, &x[rank]) == TRTAR_OK);
  for (int rank = 0; rank < 2; ++rank)
    CHECK(trtar_comm_synchronize(comms[rank], NULL) == TRTAR_OK && x[rank] == 3);
}

static void destroy_group(void) {
  for (int rank = 0; rank < 2; ++rank) trtar_comm_destroy(comms[rank]);
}

static void do_nothing(void) {}

static void abort_group(void) { trtar_comm_abort(comms[0]); }

static void be_refused(void) {
  float x = 1;
  void* memory;
  CHECK(reduce(0, &x) == TRTAR_INVALID_ARGUMENT && strstr(trtar_last_error(), "before a fork"));
  CHECK(trtar_comm_synchronize(comms[0], NULL) == TRTAR_INVALID_ARGUMENT);
  CHECK(trtar_comm_alloc(comms[0], 16, &memory) == TRTAR_INVALID_ARGUMENT);
  CHECK(trtar_comm_bind(comms[0], NULL) == TRTAR_INVALID_ARGUMENT);
}

static void use_a_group_of_its_own(void) {
  make_group();
  sum();
  destroy_group();
}

/* The child leaves by `exit`, which runs the destructors. The alarm turns a hang into a failure. */
static void in_child(void (*body)(void)) {
  pid_t child = fork();
  if (child == 0) {
    alarm(30);
    body();
    exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
  void (*const bodies[])(void) = {do_nothing, destroy_group, abort_group, be_refused,
                                  use_a_group_of_its_own};
  make_group();
  for (size_t i = 0; i < sizeof bodies / sizeof *bodies; ++i) {
    in_child(bodies[i]);
    sum();
  }
  destroy_group();
  in_child(use_a_group_of_its_own);
}
