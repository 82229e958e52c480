/* c_api PLAN_FILE PLAN_JSON: calls every function of release 0.3.0, on the host device. It reads
 * statuses and results, but not the wording of messages, which may change. */
#include <string.h>
#include <trt_allreduce.h>

#include "../cpp/check.h"

#define OK(call) CHECK((call) == TRTAR_OK)
#define EACH_RANK for (int r = 0; r < 2; ++r)

_Static_assert(TRTAR_OK == 0 && TRTAR_INVALID_ARGUMENT == 1 && TRTAR_UNAVAILABLE == 2 &&
                   TRTAR_SYSTEM == 3 && TRTAR_TIMEOUT == 4 && TRTAR_MISMATCH == 5 &&
                   TRTAR_ABORTED == 6 && TRTAR_PEER_FAILED == 7 && TRTAR_INTERNAL == 8,
               "statuses");
_Static_assert(TRTAR_FLOAT16 == 0 && TRTAR_BFLOAT16 == 1 && TRTAR_FLOAT32 == 2 && TRTAR_BYTES == 15,
               "types");
_Static_assert(TRTAR_AUTO == 0 && TRTAR_ONESHOT == 1 && TRTAR_TWOSHOT == 2 && TRTAR_RING == 3 &&
                   TRTAR_NCCL == 4,
               "strategies");
_Static_assert(TRTAR_DEVICE_CURRENT == -1 && TRTAR_DEVICE_HOST == -2, "devices");
_Static_assert(sizeof(trtar_unique_id) == 128, "the id");

/* A library that reads past `struct_size` finds junk there, and not zeros that mean defaults. */
static struct {
  trtar_options options;
  unsigned char junk[256];
} given = {.options = {.struct_size = sizeof(trtar_options),
                       .name = "tp",
                       .timeout_seconds = 30,
                       .workspace_bytes = 1 << 20,
                       .tuning_table = "",
                       .allow_inexact = 0,
                       .abort_setup = NULL}};

static trtar_comm* comms[2];

static void create_pair(void) {
  OK(trtar_comm_create_all(comms, (int[]){TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST}, 2,
                           &given.options));
  EACH_RANK CHECK(trtar_comm_rank(comms[r]) == r && trtar_comm_world_size(comms[r]) == 2);
}

static void finish(void) { EACH_RANK OK(trtar_comm_synchronize(comms[r], NULL)); }

static void sums(void) {
  for (trtar_strategy strategy = TRTAR_AUTO; strategy <= TRTAR_RING; ++strategy) {
    /* 0x3c00 is 1 in float16, and 2^-7 in bfloat16. */
    uint16_t half[2] = {0x3c00, 0x3c00}, brain[2] = {0x3c00, 0x3c00};
    float x[2] = {1, 2}, y[2];
    EACH_RANK {
      OK(trtar_all_reduce(comms[r], &half[r], &half[r], 1, TRTAR_FLOAT16, strategy, 0, NULL));
      OK(trtar_all_reduce(comms[r], &brain[r], &brain[r], 1, TRTAR_BFLOAT16, strategy, 1, NULL));
      OK(trtar_all_reduce(comms[r], &x[r], &y[r], 1, TRTAR_FLOAT32, strategy, 2, NULL));
    }
    finish();
    EACH_RANK CHECK(half[r] == 0x4000 && brain[r] == 0x3c80 && y[r] == 3);
  }
}

static void other_collectives(void) {
  const float x[2][2] = {{1, 2}, {3, -9}}, residual[] = {-1, 3}, weight[] = {2, 3}, bias[] = {1, 0};
  float scattered[2], swapped[2][2], normed[2][2], renewed[2][2];
  char gathered[2][7] = {"", ""};
  EACH_RANK {
    OK(trtar_all_gather(comms[r], r ? "def" : "abc", gathered[r], 3, TRTAR_BYTES, TRTAR_AUTO, 0,
                        NULL));
    OK(trtar_reduce_scatter(comms[r], x[r], &scattered[r], 1, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL));
    OK(trtar_all_to_all(comms[r], x[r], swapped[r], 1, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL));
    /* The mean square is 16, so an eps of 48 makes the root 8. */
    OK(trtar_all_reduce_rms_norm(comms[r], x[r], residual, weight, bias, normed[r], renewed[r], 1,
                                 2, 48, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL));
  }
  finish();
  EACH_RANK {
    CHECK(!strcmp(gathered[r], "abcdef") && scattered[r] == x[0][r] + x[1][r]);
    CHECK(swapped[r][0] == x[0][r] && swapped[r][1] == x[1][r]);
    CHECK(renewed[r][0] == 4 && renewed[r][1] == -4 && normed[r][0] == 1 && normed[r][1] == -1.5);
  }
}

static void plans(const char* file, const char* json) {
  trtar_plan* plan[2];
  OK(trtar_plan_load(&plan[0], file));
  OK(trtar_plan_parse(&plan[1], json, strlen(json)));
  /* This struct has no size field, so the library may never write more of it. */
  struct {
    trtar_plan_info info;
    uint64_t guard;
  } out = {.guard = 0x5555555555555555};
  OK(trtar_plan_describe(plan[0], &out.info));
  CHECK(out.info.world_size == 2 && out.info.input_shards == 1 && out.info.output_shards == 1);
  CHECK(!out.info.allows_in_place && out.info.granule_bytes == 16);
  CHECK(out.guard == 0x5555555555555555);

  float x[2][4] = {{1, 2, 3, 4}, {10, 20, 30, 40}}, y[2][4];
  EACH_RANK OK(trtar_comm_prepare_plan(comms[r], plan[r]));
  EACH_RANK OK(trtar_run_plan(comms[r], plan[r], x[r], y[r], 4, TRTAR_FLOAT32, 0, NULL));
  EACH_RANK trtar_plan_destroy(plan[r]);
  finish();
  EACH_RANK CHECK(y[r][0] == 11 && y[r][3] == 44);
}

static void use_alone(trtar_comm* comm) {
  void* memory;
  uint64_t total, direct;
  OK(trtar_comm_alloc(comm, sizeof(float), &memory));
  float x = 5;
  OK(trtar_all_reduce(comm, &x, memory, 1, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL));
  OK(trtar_comm_synchronize(comm, NULL));
  OK(trtar_comm_call_counts(comm, &total, &direct));
  CHECK(*(float*)memory == 5 && total == 1 && direct == 0 && trtar_comm_uses_nccl(comm) == 0);
  OK(trtar_free(memory));
  OK(trtar_comm_bind(comm, NULL));
  OK(trtar_comm_status(comm));
  OK(trtar_comm_abort(comm));
  CHECK(trtar_comm_status(comm) == TRTAR_ABORTED);
  trtar_comm_destroy(comm);
}

static int gather_alone(void* calls, const void* own, void* all, size_t bytes_each) {
  ++*(int*)calls;
  memcpy(all, own, bytes_each);
  return 0;
}

static void ways_to_start(void) {
  trtar_unique_id id;
  trtar_comm* comm;
  OK(trtar_unique_id_create_at(&id, "127.0.0.1:29400"));
  OK(trtar_unique_id_create(&id));
  OK(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 1, &id, 0, &given.options));
  use_alone(comm);

  int calls = 0;
  const trtar_all_gather_fn gather = gather_alone;
  OK(trtar_comm_create_from_all_gather(&comm, TRTAR_DEVICE_HOST, 1, 0, gather, &calls,
                                       &given.options));
  CHECK(calls > 0);
  use_alone(comm);

  OK(trtar_comm_create_from_env(&comm, TRTAR_DEVICE_HOST, &given.options));
  use_alone(comm);
}

static void failures(void) {
  trtar_options options = given.options;
  trtar_unique_id id;
  trtar_comm* comm;
  options.timeout_seconds = 0.2;
  OK(trtar_unique_id_create(&id));
  CHECK(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, 0, &options) == TRTAR_TIMEOUT);
  options.abort_setup = &(int){1};
  OK(trtar_unique_id_create(&id));
  CHECK(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, 0, &options) == TRTAR_ABORTED);
  CHECK(!comm && trtar_comm_status(comm) == TRTAR_INVALID_ARGUMENT && *trtar_last_error());

  float x[2] = {1, 2};
  EACH_RANK OK(trtar_all_reduce(comms[r], &x[r], &x[r], 1, TRTAR_FLOAT32, TRTAR_AUTO, r, NULL));
  EACH_RANK CHECK(trtar_comm_synchronize(comms[r], NULL) == TRTAR_MISMATCH);
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  memset(given.junk, 0xff, sizeof given.junk);
  ways_to_start();
  create_pair();
  sums();
  other_collectives();
  plans(argv[1], argv[2]);
  failures();
  EACH_RANK trtar_comm_destroy(comms[r]);
  /* Which of the two depends on whether this machine has TensorRT. */
  const trtar_status registered = trtar_register_plugins();
  CHECK(registered == TRTAR_OK || registered == TRTAR_UNAVAILABLE);
  CHECK(trtar_main(2, (const char*[]){"trt-allreduce", "--version"}) == 0);
  printf("done with %s\n", trtar_version());
}
