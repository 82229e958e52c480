/* Every function of the C API, from C, on the host device. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "trt_allreduce.h"

#define OK(call) CHECK((call) == TRTAR_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(trtar_last_error(), text))

static const trtar_options options = {.struct_size = sizeof options,
                                      .timeout_seconds = 30,
                                      .workspace_bytes = 1 << 20,
                                      .tuning_table = ""};

/* Runs on each of two ranks: one all-reduce in registered memory, and then teardown. */
static void use_and_destroy(trtar_comm* comm) {
  void* memory;
  OK(trtar_comm_alloc(comm, 4 * sizeof(float), &memory));
  float* values = memory;
  for (int i = 0; i < 4; ++i) values[i] = (float)(i * (trtar_comm_rank(comm) + 1));
  OK(trtar_all_reduce(comm, values, values, 4, TRTAR_FLOAT32, TRTAR_TWOSHOT, 7, NULL));
  OK(trtar_comm_synchronize(comm, NULL));
  CHECK(values[0] == 0 && values[3] == 9 && trtar_comm_world_size(comm) == 2);
  uint64_t total, direct;
  OK(trtar_comm_call_counts(comm, &total, &direct));
  CHECK(total == 1 && direct == 1);
  OK(trtar_free(memory));
  FAILS(trtar_free(memory), TRTAR_INVALID_ARGUMENT, "freed already");
  trtar_comm_destroy(comm);
}

/* The options struct of release 0.1 ends before `abort_setup`, so with that size the flag must not
 * be read. */
static void abort_set_up(void) {
  static const int yes = 1;
  trtar_options aborted = options;
  aborted.abort_setup = &yes;
  trtar_unique_id id;
  trtar_comm* comm;
  OK(trtar_unique_id_create(&id));
  FAILS(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, 0, &aborted), TRTAR_ABORTED, "aborted");
  aborted.struct_size = offsetof(trtar_options, abort_setup);
  aborted.timeout_seconds = 0.2;
  FAILS(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, 0, &aborted), TRTAR_TIMEOUT, "rank 1");
}

static void ids_with_addresses(void) {
  trtar_unique_id id;
  OK(trtar_unique_id_create_at(&id, "127.0.0.1:29400"));
  FAILS(trtar_unique_id_create_at(&id, "127.0.0.1"), TRTAR_INVALID_ARGUMENT, "a port");
  FAILS(trtar_unique_id_create_at(&id, NULL), TRTAR_INVALID_ARGUMENT, "null");
  CHECK(trtar_comm_uses_nccl(NULL) == -1 && trtar_comm_transport(NULL) == -1);
  CHECK(trtar_main(2, (const char*[]){"trt-allreduce", "--version"}) == 0 &&
        trtar_main(0, NULL) == 2);
}

static void sub_groups(void) {
  trtar_comm *comm, *part;
  OK(trtar_comm_create_all(&comm, (const int[]){TRTAR_DEVICE_HOST}, 1, &options));
  OK(trtar_comm_split(comm, 7, 0, &part));
  CHECK(trtar_comm_rank(part) == 0 && trtar_comm_world_size(part) == 1);
  trtar_comm_destroy(part);
  OK(trtar_comm_split(comm, TRTAR_NO_COLOR, 0, &part));
  CHECK(part == NULL);
  FAILS(trtar_comm_split(comm, -2, 0, &part), TRTAR_INVALID_ARGUMENT, "-2");
  FAILS(trtar_comm_split(comm, 0, 0, NULL), TRTAR_INVALID_ARGUMENT, "null");
  trtar_comm_destroy(comm);
}

static void across_processes(void) {
  trtar_unique_id id;
  OK(trtar_unique_id_create(&id));
  pid_t child = fork();
  trtar_comm* comm;
  OK(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, child == 0, &options));
  use_and_destroy(comm);
  if (child == 0) _exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static pthread_barrier_t everyone;
static char gathered[1024];

static int all_gather(void* rank, const void* own, void* all, size_t bytes_each) {
  memcpy(gathered + *(int*)rank * bytes_each, own, bytes_each);
  pthread_barrier_wait(&everyone);
  memcpy(all, gathered, 2 * bytes_each);
  return 0;
}

static void* join_by_callback(void* rank) {
  trtar_comm* comm;
  OK(trtar_comm_create_from_all_gather(&comm, TRTAR_DEVICE_HOST, 2, *(int*)rank, all_gather, rank,
                                       &options));
  use_and_destroy(comm);
  return NULL;
}

static void through_a_callback(void) {
  int ranks[] = {0, 1};
  pthread_t other;
  pthread_barrier_init(&everyone, NULL, 2);
  pthread_create(&other, NULL, join_by_callback, &ranks[1]);
  join_by_callback(&ranks[0]);
  pthread_join(other, NULL);
}

static void other_collectives(void) {
  trtar_comm* comms[2];
  const int devices[] = {TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST};
  OK(trtar_comm_create_all(comms, devices, 2, &options));
  const float x[2][2] = {{1, 2}, {3, -9}}, residual[] = {-1, 3}, weight[] = {2, 3}, bias[] = {1, 0};
  float scattered[2], swapped[2][2], normed[2][2], renewed[2][2];
  char gathered[2][7] = {"abc", "...def"};
  for (int r = 0; r < 2; ++r) {
    OK(trtar_all_gather(comms[r], gathered[r] + 3 * r, gathered[r], 3, TRTAR_BYTES, TRTAR_AUTO, 0,
                        NULL));
    OK(trtar_reduce_scatter(comms[r], x[r], &scattered[r], 1, TRTAR_FLOAT32, TRTAR_AUTO, 1, NULL));
    OK(trtar_all_to_all(comms[r], x[r], swapped[r], 1, TRTAR_FLOAT32, TRTAR_ONESHOT, 2, NULL));
    OK(trtar_all_reduce_rms_norm(comms[r], x[r], residual, weight, bias, normed[r], renewed[r], 1,
                                 2, 48, TRTAR_FLOAT32, TRTAR_AUTO, 3, NULL));
  }
  for (int r = 0; r < 2; ++r) {
    OK(trtar_comm_synchronize(comms[r], NULL));
    CHECK(!strcmp(gathered[r], "abcdef") && scattered[r] == x[0][r] + x[1][r]);
    CHECK(swapped[r][0] == x[0][r] && swapped[r][1] == x[1][r]);
    CHECK(renewed[r][0] == 4 && renewed[r][1] == -4 && normed[r][0] == 1 && normed[r][1] == -1.5);
  }
  float columns[2][4];
  for (int r = 0; r < 2; ++r) {
    OK(trtar_exchange(comms[r], TRTAR_ALL_GATHER, x[r], columns[r], 2, 1, TRTAR_FLOAT32, TRTAR_AUTO,
                      4, NULL));
  }
  for (int r = 0; r < 2; ++r) {
    OK(trtar_comm_synchronize(comms[r], NULL));
    CHECK(!memcmp(columns[r], (float[]){1, 3, 2, -9}, sizeof columns[r]));
  }
  FAILS(trtar_exchange(comms[0], 3, x, columns, 1, 1, TRTAR_FLOAT32, TRTAR_AUTO, 0, NULL),
        TRTAR_INVALID_ARGUMENT, "pattern 3");
  FAILS(trtar_all_reduce(comms[0], x, normed, 1, TRTAR_BYTES, TRTAR_AUTO, 0, NULL),
        TRTAR_INVALID_ARGUMENT, "cannot sum");
  for (int r = 0; r < 2; ++r) trtar_comm_destroy(comms[r]);
}

static void layer_norm_in_fp8(void) {
  trtar_comm* comms[2];
  const int devices[] = {TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST};
  OK(trtar_comm_create_all(comms, devices, 2, &options));
  const float x[] = {3, -1}, residual[] = {-1, -1}, weight[] = {1, 2}, shift[] = {0, -999};
  float renewed[2][2];
  uint8_t normed[2][2];
  trtar_norm norm = {.struct_size = sizeof norm,
                     .kind = TRTAR_LAYER_NORM,
                     .dtype = TRTAR_FLOAT32,
                     .weight_dtype = TRTAR_FLOAT32,
                     .eps = 48,
                     .weight_offset = 1,
                     .fp8_output = 1,
                     .out_scale = 0.5,
                     .rows = 1,
                     .hidden = 2,
                     .input = x,
                     .residual = residual,
                     .weight = weight,
                     .shift = shift};
  for (int r = 0; r < 2; ++r) {
    norm.normed = normed[r], norm.new_residual = renewed[r];
    OK(trtar_all_reduce_norm(comms[r], &norm, TRTAR_AUTO, 0, NULL));
  }
  for (int r = 0; r < 2; ++r) {
    OK(trtar_comm_synchronize(comms[r], NULL));
    /* 2, and the most negative value. */
    CHECK(renewed[r][0] == 5 && renewed[r][1] == -3 && normed[r][0] == 0x40 &&
          normed[r][1] == 0xfe);
  }
  norm.fp8_output = 0;
  FAILS(trtar_all_reduce_norm(comms[0], &norm, TRTAR_AUTO, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "`fp8_output` is not set");
  norm.struct_size = 0;
  FAILS(trtar_all_reduce_norm(comms[0], &norm, TRTAR_AUTO, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "sizeof(trtar_norm)");
  FAILS(trtar_all_reduce_norm(comms[0], NULL, TRTAR_AUTO, 0, NULL), TRTAR_INVALID_ARGUMENT, "norm");
  for (int r = 0; r < 2; ++r) trtar_comm_destroy(comms[r]);
}

static void plans(void) {
  static const char json[] =
      "{\"collective\": \"allreduce\", \"inplace\": false, \"gpus\": [{\"id\": 0, "
      "\"input_chunks\": 1,"
      "\"output_chunks\": 1, \"scratch_chunks\": 0, \"threadblocks\": [{\"id\": 0, \"ops\": [{"
      "\"name\": \"copy\", \"src_buff\": [{\"type\": \"i\", \"index\": 0, \"size\": 1}],"
      "\"dst_buff\": [{\"type\": \"o\", \"index\": 0, \"size\": 1}]}]}]}]}";
  trtar_plan* plan;
  FAILS(trtar_plan_load(&plan, "/nonexistent.json"), TRTAR_INVALID_ARGUMENT, "/nonexistent.json");
  FAILS(trtar_plan_parse(&plan, json, 20), TRTAR_INVALID_ARGUMENT, "not a plan in JSON");
  OK(trtar_plan_parse(&plan, json, sizeof json - 1));
  trtar_plan_info info;
  OK(trtar_plan_describe(plan, &info));
  CHECK(info.world_size == 1 && info.granule_bytes == 16 && !info.allows_in_place);

  trtar_comm* comm;
  float x[4] = {1, 2, 3, 4}, y[4] = {0};
  OK(trtar_comm_create_all(&comm, (int[]){TRTAR_DEVICE_HOST}, 1, &options));
  OK(trtar_comm_prepare_plan(comm, plan));
  OK(trtar_run_plan(comm, plan, x, y, 4, TRTAR_FLOAT32, 0, NULL));
  trtar_plan_destroy(plan);
  OK(trtar_comm_synchronize(comm, NULL));
  CHECK(!memcmp(x, y, sizeof x));
  trtar_comm_destroy(comm);
}

static void failures(void) {
  trtar_comm* comms[2];
  trtar_unique_id blank = {{0}};
  FAILS(trtar_comm_create(comms, TRTAR_DEVICE_HOST, 2, &blank, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "unique id");
  CHECK(comms[0] == NULL && trtar_comm_rank(NULL) == -1);
  FAILS(trtar_comm_create_from_env(comms, TRTAR_DEVICE_HOST, NULL), TRTAR_INVALID_ARGUMENT,
        "mpirun");
  FAILS(trtar_comm_status(NULL), TRTAR_INVALID_ARGUMENT, "`comm` is null");

  const int devices[] = {TRTAR_DEVICE_HOST, TRTAR_DEVICE_HOST};
  FAILS(trtar_comm_create_all(comms, devices, 9, NULL), TRTAR_INVALID_ARGUMENT, "1 to 8");
  OK(trtar_comm_create_all(comms, devices, 2, &options));
  float x[2] = {1, 2};
  FAILS(trtar_all_reduce(comms[0], x, x, 1, 9, TRTAR_AUTO, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "dtype 9");
  FAILS(trtar_all_reduce(comms[0], x, x, 1, TRTAR_FLOAT32, -1, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "strategy");
  for (int refused = 0; refused < 2; ++refused) OK(trtar_comm_refuse(comms[1], NULL));
  OK(trtar_all_reduce(comms[0], &x[0], &x[0], 1, TRTAR_FLOAT16, TRTAR_ONESHOT, 0, NULL));
  OK(trtar_all_reduce(comms[1], &x[1], &x[1], 1, TRTAR_BFLOAT16, TRTAR_RING, 0, NULL));
  FAILS(trtar_comm_synchronize(comms[0], NULL), TRTAR_MISMATCH, "1 bfloat16, ring");
  FAILS(trtar_comm_synchronize(comms[1], NULL), TRTAR_MISMATCH, "type and the strategy");
  for (int i = 0; i < 2; ++i) trtar_comm_destroy(comms[i]);

  OK(trtar_comm_create_all(comms, devices, 1, NULL));
  uint64_t bound;
  OK(trtar_bound_comm_id("lone", &bound));
  CHECK(bound == 0 && trtar_comm_id(comms[0]) != 0);
  OK(trtar_comm_bind(comms[0], "lone"));
  OK(trtar_bound_comm_id("lone", &bound));
  CHECK(bound == trtar_comm_id(comms[0]));
  OK(trtar_comm_unbind(comms[0]));
  OK(trtar_bound_comm_id("lone", &bound));
  CHECK(bound == 0);
  OK(trtar_comm_abort(comms[0]));
  FAILS(trtar_comm_status(comms[0]), TRTAR_ABORTED, "aborted");
  trtar_comm_destroy(comms[0]);
}

/* Set-up fails if the ranks' settings differ, so its status shows what was read from each
 * struct. */
static trtar_status join_pair(const trtar_options* first, const trtar_options* second) {
  trtar_unique_id id;
  OK(trtar_unique_id_create(&id));
  pid_t child = fork();
  trtar_comm* comm;
  trtar_status joined =
      trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, child == 0, child ? first : second);
  trtar_comm_destroy(comm);
  if (child == 0) _exit(0);
  CHECK(waitpid(child, NULL, 0) == child);
  return joined;
}

static void settings_from_the_environment(void) {
  trtar_options given = options;
  given.allow_inexact = 1;
  setenv("TRTAR_WORKSPACE_MIB", " 1\r", 1);
  setenv("TRTAR_ALLOW_INEXACT", "Yes", 1);
  OK(join_pair(NULL, &given));
  given.allow_inexact = 0, given.exact_only = 1;
  FAILS(join_pair(NULL, &given), TRTAR_MISMATCH, "allow_inexact");
  given.exact_only = 0, given.workspace_bytes = 2 << 20;
  FAILS(join_pair(NULL, &given), TRTAR_MISMATCH, "workspace size");
  setenv("TRTAR_MAX_BLOCKS", "3", 1);
  given.workspace_bytes = 0, given.max_blocks = 3;
  OK(join_pair(NULL, &given));
  given.max_blocks = 4;
  FAILS(join_pair(NULL, &given), TRTAR_MISMATCH, "max_blocks");
  given.max_blocks = 1;
  FAILS(join_pair(&given, &given), TRTAR_INVALID_ARGUMENT, "at least 2 blocks");
  given.struct_size = offsetof(trtar_options, max_blocks);
  OK(join_pair(NULL, &given));
  given.struct_size = sizeof given, given.max_blocks = 0, given.transport = TRTAR_TRANSPORT_SHM;
  FAILS(join_pair(NULL, &given), TRTAR_MISMATCH, "option transport");
  OK(join_pair(&given, &given));
  given.transport = 9;
  FAILS(join_pair(&given, &given), TRTAR_INVALID_ARGUMENT, "9 is no trtar_transport");
  given.transport = 0, given.compression = "off";
  FAILS(join_pair(NULL, &given), TRTAR_MISMATCH, "option compression");

  trtar_unique_id id;
  trtar_comm* comm;
  OK(trtar_unique_id_create(&id));
  setenv("TRTAR_TIMEOUT", "0.25", 1);
  FAILS(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 2, &id, 0, NULL), TRTAR_TIMEOUT, "250ms");
  setenv("TRTAR_ALLOW_INEXACT", "maybe", 1);
  FAILS(trtar_comm_create(&comm, TRTAR_DEVICE_HOST, 1, &id, 0, NULL), TRTAR_INVALID_ARGUMENT,
        "TRTAR_ALLOW_INEXACT");
}

int main(void) {
  across_processes();
  sub_groups();
  abort_set_up();
  ids_with_addresses();
  through_a_callback();
  other_collectives();
  layer_norm_in_fp8();
  plans();
  failures();
  settings_from_the_environment();
  printf("done with %s\n", trtar_version());
}
