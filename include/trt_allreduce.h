/* The C API of libtrt_allreduce.so.
 *
 * Every function that can fail returns a status, and leaves a message for trtar_last_error().
 * All are thread-safe, and leave the thread's current CUDA context as they found it.
 *
 * In the child of a fork, calls on the parent's communicators fail, and aborting, destroying or
 * freeing what is the parent's does nothing. */
#ifndef TRT_ALLREDUCE_H
#define TRT_ALLREDUCE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum trtar_status {
  TRTAR_OK = 0,
  TRTAR_INVALID_ARGUMENT = 1,
  TRTAR_UNAVAILABLE = 2, /* no driver, GPU, peer access or TensorRT */
  TRTAR_SYSTEM = 3,      /* CUDA or the operating system failed */
  TRTAR_TIMEOUT = 4,     /* a rank stayed silent past the deadline */
  TRTAR_MISMATCH = 5,    /* the ranks disagree on a call or a setting */
  TRTAR_ABORTED = 6,
  TRTAR_PEER_FAILED = 7, /* another rank failed or left during set-up */
  TRTAR_INTERNAL = 8
} trtar_status;

typedef enum trtar_dtype {
  TRTAR_FLOAT16 = 0,
  TRTAR_BFLOAT16 = 1,
  TRTAR_FLOAT32 = 2,
  TRTAR_BYTES = 15 /* of any type, for the calls that only copy */
} trtar_dtype;

typedef enum trtar_strategy {
  TRTAR_AUTO = 0,
  TRTAR_ONESHOT = 1,
  TRTAR_TWOSHOT = 2,
  TRTAR_RING = 3,
  /* The first such call starts NCCL, so it waits for all ranks and cannot be captured. */
  TRTAR_NCCL = 4
} trtar_strategy;

/* A `device` is a GPU's index, for its primary context, or one of these. */
enum {
  TRTAR_DEVICE_CURRENT = -1, /* this thread's CUDA context, or GPU 0 if it has none */
  TRTAR_DEVICE_HOST = -2     /* CPU threads and host pointers; streams must be null */
};

/* How data moves between ranks. */
typedef enum trtar_transport {
  /* The first of the others that works. */
  TRTAR_TRANSPORT_AUTO = 1,
  /* Memory that the GPUs map from each other. It needs peer access. */
  TRTAR_TRANSPORT_P2P = 2,
  /* Pinned host memory. It gives the same bits as p2p. */
  TRTAR_TRANSPORT_SHM = 3,
  /* NCCL, which needs allow_inexact. Only this one crosses hosts. */
  TRTAR_TRANSPORT_NCCL = 4
} trtar_transport;

typedef struct trtar_unique_id {
  uint8_t bytes[128];
} trtar_unique_id;

/* A field that is zero takes its value from the environment variable that its comment names, or
 * else the default. Passing null for the options leaves every field so. */
typedef struct trtar_options {
  /* sizeof(trtar_options), so that later versions can add fields. */
  size_t struct_size;
  /* Names the group in errors, and tells apart groups of one launcher. "tp" by default. */
  const char* name;
  /* The deadline of any one wait for a peer. TRTAR_TIMEOUT, else 60. */
  double timeout_seconds;
  /* Must be the same on all ranks. TRTAR_WORKSPACE_MIB, else 64 MiB. */
  size_t workspace_bytes;
  /* A file, or "" for none. TRTAR_TUNING, else ~/.config/trt-allreduce/tuning.json. */
  const char* tuning_table;
  /* Lets TRTAR_AUTO choose the ring or NCCL, whose sums are not exact. Must be the same on all
   * ranks. TRTAR_ALLOW_INEXACT, else no. */
  int allow_inexact;
  /* Another thread can abort set-up by storing non-zero here, atomically. */
  const int* abort_setup;
  /* Non-zero ignores TRTAR_ALLOW_INEXACT. */
  int exact_only;
  /* The most blocks that a call launches, to leave room for kernels on other streams. At least 2,
   * and the same on all ranks. TRTAR_MAX_BLOCKS, else no cap. */
  size_t max_blocks;
  /* A trtar_transport, the same on all ranks. TRTAR_TRANSPORT, else auto. */
  int transport;
  /* Whether long calls send fewer bytes: "auto", "off", "lossless", or "int8", which needs
   * allow_inexact. The same on all ranks. TRTAR_COMPRESSION, else "auto". */
  const char* compression;
} trtar_options;

typedef struct trtar_comm trtar_comm;

/* Fills `all` with every rank's `own`, in rank order, and returns 0. MPI_Allgather will do. */
typedef int (*trtar_all_gather_fn)(void* user, const void* own, void* all, size_t bytes_each);

const char* trtar_version(void);

/* The largest of each that the library takes. Later versions may add fields at the end. */
typedef struct trtar_limits {
  size_t node_ranks;  /* of a group on our kernels */
  size_t world_size;  /* of a group that NCCL serves */
  size_t field_bytes; /* of a plugin's text field, such as its group */
  size_t hidden;
  size_t plan_bytes;
} trtar_limits;

const trtar_limits* trtar_get_limits(void);

/* These take the spellings that the plugins' fields and the TRTAR_ variables take. */
trtar_status trtar_strategy_parse(const char* name, trtar_strategy* parsed);
trtar_status trtar_transport_parse(const char* name, trtar_transport* parsed);
/* Null for a value that is not in the enum. */
const char* trtar_strategy_name(trtar_strategy strategy);
const char* trtar_transport_name(trtar_transport transport);

/* The message of this thread's latest failure, valid until its next. Never null. */
const char* trtar_last_error(void);

/* Made once, in any process, and handed to every rank. Keep it secret: whoever holds it and runs as
 * the same user can join the group. */
trtar_status trtar_unique_id_create(trtar_unique_id* id);

/* The same for a group that may span hosts, whose rank 0 will listen at "host:port" during set-up.
 */
trtar_status trtar_unique_id_create_at(trtar_unique_id* id, const char* address);

/* Each of these returns once all ranks have joined. On failure it stores null. */
trtar_status trtar_comm_create(trtar_comm** comm, int device, int world_size,
                               const trtar_unique_id* id, int rank, const trtar_options* options);
/* From the variables of mpirun, srun or torchrun. */
trtar_status trtar_comm_create_from_env(trtar_comm** comm, int device,
                                        const trtar_options* options);
/* Through the caller's own all-gather, such as an MPI communicator's. */
trtar_status trtar_comm_create_from_all_gather(trtar_comm** comm, int device, int world_size,
                                               int rank, trtar_all_gather_fn all_gather, void* user,
                                               const trtar_options* options);
/* A whole group in this process: comms[r] is rank r, on devices[r]. */
trtar_status trtar_comm_create_all(trtar_comm** comms, const int* devices, int world_size,
                                   const trtar_options* options);

/* Makes a new group of the ranks that pass the same `color`, which is not negative, in the order of
 * their `key` and then of their rank. Every rank must call this. One that passes TRTAR_NO_COLOR
 * gets null. The new group has this one's device and options, and is destroyed separately. */
#define TRTAR_NO_COLOR (-1)
trtar_status trtar_comm_split(trtar_comm* comm, int color, int key, trtar_comm** part);

/* Waits for the device. Execution contexts that use the communicator keep working. Null is fine. */
void trtar_comm_destroy(trtar_comm* comm);

/* Differs from that of every other communicator that lives in this process. 0 for null. */
uint64_t trtar_comm_id(const trtar_comm* comm);

/* -1 for a null communicator. */
int trtar_comm_rank(const trtar_comm* comm);
int trtar_comm_world_size(const trtar_comm* comm);
/* The trtar_transport that set-up has chosen. */
int trtar_comm_transport(const trtar_comm* comm);
/* 1 if that is NCCL, as for a group that spans hosts. */
int trtar_comm_uses_nccl(const trtar_comm* comm);

/* Enqueues the sum of every rank's input on `stream`, a cudaStream_t, which may be capturing.
 * `output` may equal `input`. All ranks pass the same count, type, strategy and tag. */
trtar_status trtar_all_reduce(trtar_comm* comm, const void* input, void* output, size_t count,
                              trtar_dtype dtype, trtar_strategy strategy, uint32_t tag,
                              void* stream);

/* new_residual = all_reduce(input) + bias + residual, and normed = RMSNorm(new_residual) * weight.
 * `bias` may be null. The weight and the bias hold one row of `hidden` elements, at most 32768.
 * The bias, the residual and `eps` must be the same on all ranks, which compare `eps` and a sample
 * of the other two. `normed` may equal `input`, and `new_residual` may equal `residual`. */
trtar_status trtar_all_reduce_rms_norm(trtar_comm* comm, const void* input, const void* residual,
                                       const void* weight, const void* bias, void* normed,
                                       void* new_residual, size_t rows, size_t hidden, float eps,
                                       trtar_dtype dtype, trtar_strategy strategy, uint32_t tag,
                                       void* stream);

typedef enum trtar_norm_kind { TRTAR_RMS_NORM = 0, TRTAR_LAYER_NORM = 1 } trtar_norm_kind;

/* A fused call with any norm. The ranks compare every setting, and a sample of the residual and of
 * the bias. */
typedef struct trtar_norm {
  size_t struct_size; /* sizeof(trtar_norm), so that later versions can add fields */
  trtar_norm_kind kind;
  trtar_dtype dtype;
  trtar_dtype weight_dtype; /* of the weight and the shift: `dtype`, or TRTAR_FLOAT32 */
  float eps;
  float weight_offset; /* added to the weight in float32; Gemma's is 1 */
  /* Non-zero stores `normed` as FP8 (E4M3), divided by `out_scale` and saturated at 448. It then
   * cannot be `input`. */
  int fp8_output;
  float out_scale;
  size_t rows;
  size_t hidden;
  const void* input;
  const void* residual;
  const void* bias; /* or null */
  const void* weight;
  const void* shift; /* LayerNorm adds it after the weight; null for RMSNorm */
  void* normed;
  void* new_residual;
} trtar_norm;

/* As trtar_all_reduce_rms_norm. `norm` is read before it returns. */
trtar_status trtar_all_reduce_norm(trtar_comm* comm, const trtar_norm* norm,
                                   trtar_strategy strategy, uint32_t tag, void* stream);

/* The device memory that either product of that shape needs for its own use while it runs. It is
 * zero for a few tokens, and never falls as an extent grows. It needs no alignment. */
size_t trtar_product_scratch_bytes(size_t tokens, size_t depth, size_t width);

/* A row-parallel product: output = sum over the ranks of (input x weight^T) + bias + residual. The
 * ranks compare all but the depth, and a sample of the residual and of the bias. */
typedef struct trtar_row_parallel {
  size_t struct_size; /* sizeof(trtar_row_parallel) */
  trtar_dtype dtype;  /* float16 or bfloat16 */
  size_t tokens;
  size_t depth;
  size_t width;
  const void* input;    /* [tokens, depth] */
  const void* weight;   /* [width, depth] */
  const void* bias;     /* [width], or null */
  const void* residual; /* [tokens, width], or null */
  void* output;         /* [tokens, width], which may be `residual` */
  void* scratch;
  size_t scratch_bytes; /* at least trtar_product_scratch_bytes(tokens, depth, width) */
} trtar_row_parallel;

/* The strategy is auto, one-shot or two-shot. `product` is read before it returns. */
trtar_status trtar_matmul_all_reduce(trtar_comm* comm, const trtar_row_parallel* product,
                                     trtar_strategy strategy, uint32_t tag, void* stream);

typedef enum trtar_activation {
  TRTAR_IDENTITY = 0,
  TRTAR_SILU = 1,
  TRTAR_GELU = 2,
  TRTAR_GELU_TANH = 3
} trtar_activation;

/* A norm and a column-parallel product. With n = norm(input) and y = n x weight^T + bias, the
 * output is activation(y), or with a gate activation(n x gate^T + gate_bias) * y. */
typedef struct trtar_column_parallel {
  size_t struct_size; /* sizeof(trtar_column_parallel) */
  trtar_dtype dtype;  /* float16 or bfloat16 */
  trtar_norm_kind norm;
  trtar_dtype norm_dtype; /* of `norm_weight` and `shift`: `dtype`, or TRTAR_FLOAT32 */
  trtar_activation activation;
  float eps;
  float weight_offset; /* added to `norm_weight` in float32 */
  size_t tokens;
  size_t depth;
  size_t width;
  const void* input;       /* [tokens, depth] */
  const void* norm_weight; /* [depth] */
  const void* shift;       /* [depth] for LayerNorm, and null for RMSNorm */
  const void* weight;      /* [width, depth] */
  const void* bias;        /* [width], or null */
  const void* gate;        /* [width, depth], or null */
  const void* gate_bias;   /* [width], or null */
  void* output;            /* [tokens, width] */
  void* scratch;
  size_t scratch_bytes; /* at least trtar_product_scratch_bytes(tokens, depth, width) */
} trtar_column_parallel;

/* No peer takes part. `product` is read before it returns. */
trtar_status trtar_norm_matmul(trtar_comm* comm, const trtar_column_parallel* product,
                               void* stream);

/* In these three, `count` is of one shard, and the strategy is auto, one-shot or NCCL. */

/* One shard in, and every rank's out. `input` may be this rank's shard of `output`. */
trtar_status trtar_all_gather(trtar_comm* comm, const void* input, void* output, size_t count,
                              trtar_dtype dtype, trtar_strategy strategy, uint32_t tag,
                              void* stream);
/* A shard for each rank in, and the sum of this rank's out. `output` may be that shard of `input`.
 */
trtar_status trtar_reduce_scatter(trtar_comm* comm, const void* input, void* output, size_t count,
                                  trtar_dtype dtype, trtar_strategy strategy, uint32_t tag,
                                  void* stream);
/* A shard for each rank in, and one from each out. `output` may equal `input`, but not under NCCL.
 */
trtar_status trtar_all_to_all(trtar_comm* comm, const void* input, void* output, size_t count,
                              trtar_dtype dtype, trtar_strategy strategy, uint32_t tag,
                              void* stream);

typedef enum trtar_pattern {
  TRTAR_ALL_GATHER = 0,
  TRTAR_REDUCE_SCATTER = 1,
  TRTAR_ALL_TO_ALL = 2
} trtar_pattern;

/* Any of the three along an inner axis. A tensor of one shard has the shape [rows, count], and one
 * with a shard for each rank [rows, ranks, count]. With several rows, only an all-to-all runs in
 * place. */
trtar_status trtar_exchange(trtar_comm* comm, trtar_pattern pattern, const void* input,
                            void* output, size_t rows, size_t count, trtar_dtype dtype,
                            trtar_strategy strategy, uint32_t tag, void* stream);

/* An MSCCL++ execution plan that has passed its checks. One serves any number of communicators. */
typedef struct trtar_plan trtar_plan;

typedef struct trtar_plan_info {
  int world_size;
  /* Each is 1 or the world size. Both are 1 for an all-reduce. */
  int input_shards;
  int output_shards;
  int allows_in_place;
  size_t granule_bytes; /* a shard must be a multiple of this */
} trtar_plan_info;

/* On failure they store null, and the message names the rank, the block and the step. */
trtar_status trtar_plan_load(trtar_plan** plan, const char* path);
trtar_status trtar_plan_parse(trtar_plan** plan, const void* json, size_t bytes);
/* Calls and graphs that use it keep working. Null is fine. */
void trtar_plan_destroy(trtar_plan* plan);
trtar_status trtar_plan_describe(const trtar_plan* plan, trtar_plan_info* info);

/* Copies the plan to the device. Otherwise its first run does, which then cannot be captured. */
trtar_status trtar_comm_prepare_plan(trtar_comm* comm, const trtar_plan* plan);
/* `count` is of one shard. In place, the pointers are as for the built-in collective. */
trtar_status trtar_run_plan(trtar_comm* comm, const trtar_plan* plan, const void* input,
                            void* output, size_t count, trtar_dtype dtype, uint32_t tag,
                            void* stream);

/* Device memory that the peers can address, for tensors or for TensorRT's context memory. Two-shot
 * works on it with no staging. Every rank must call this, each with a size of its own. Under any
 * transport but p2p it is plain device memory. */
trtar_status trtar_comm_alloc(trtar_comm* comm, size_t bytes, void** memory);

/* Does not wait for the peers, which may still have the memory mapped. It is released once every
 * rank has freed its own, at the group's next allocation or its end. Null is fine. */
trtar_status trtar_free(void* memory);

/* How many calls have run, and how many of them worked directly on registered memory. */
trtar_status trtar_comm_call_counts(const trtar_comm* comm, uint64_t* total, uint64_t* direct);

/* Why the group has failed, if it has. It makes no CUDA call, so it knows only of the collectives
 * that have finished. */
trtar_status trtar_comm_status(const trtar_comm* comm);

/* Waits for the stream, and then gives the status. */
trtar_status trtar_comm_synchronize(trtar_comm* comm, void* stream);

/* Fails the group, from any thread. Running calls stop waiting for their peers, and new calls are
 * refused. The peers' calls fail too, without waiting for their deadline. */
trtar_status trtar_comm_abort(trtar_comm* comm);

/* A call that is refused for its arguments launches nothing. Ranks compare how many they have
 * refused, so that one which only some refuse makes the next a mismatch, and not the sum of two
 * requests. This counts a call that the caller leaves out after a check of its own. The mismatch
 * quotes `why`, which may be null. The strategy `nccl`, and a group that NCCL serves, compare
 * nothing. */
trtar_status trtar_comm_refuse(trtar_comm* comm, const char* why);

/* Makes the plugin layers of `group` (null for "tp") use the communicator, in the execution
 * contexts that this thread creates from now on. Where a process holds one rank, that goes for its
 * other threads too. */
trtar_status trtar_comm_bind(trtar_comm* comm, const char* group);
/* Ends all its bindings. Execution contexts that have found it keep it. */
trtar_status trtar_comm_unbind(trtar_comm* comm);

/* Stores the trtar_comm_id of the communicator that this thread's layers of `group` would use, or 0
 * if none is bound. It fails where the process holds several ranks and the thread has bound none.
 */
trtar_status trtar_bound_comm_id(const char* group, uint64_t* id);

/* The library registers its plugins when opened. Call this if TensorRT could not be found then. */
trtar_status trtar_register_plugins(void);

/* The trt-allreduce command, for a program that does nothing else. It starts its ranks by running
 * argv[0] again. Returns the exit code. A library built without the feature `cli` lacks it. */
int trtar_main(int argc, const char* const* argv);

/* The rest serves the Python package, and may change with it in any release. Contexts, streams and
 * graphs are CUDA's handles. */

/* -1 if there is no driver. A driver that is there and does not work is an error. */
trtar_status trtar_gpu_count(int* count);
/* `name` has 256 bytes. */
trtar_status trtar_gpu_name(int gpu, char* name);
trtar_status trtar_gpu_multiprocessors(int gpu, int* count);
trtar_status trtar_gpu_of(const void* address, int* gpu);
/* A GPU's primary context, which is valid while another owner retains it. For TRTAR_DEVICE_CURRENT
 * it is the thread's context, or null. */
trtar_status trtar_context_get(int device, void** context, int* gpu);
trtar_status trtar_context_push(void* context);
trtar_status trtar_context_pop(void);
trtar_status trtar_context_synchronize(void* context);
trtar_status trtar_stream_synchronize(void* context, void* stream);

/* Destroying it frees some memory or a graph. Any thread may do so at any time. */
typedef struct trtar_owner trtar_owner;
void trtar_owner_destroy(trtar_owner* owner);
/* Allocated and freed in the stream's order. A capture records both. */
trtar_status trtar_stream_allocate(void* context, void* stream, size_t bytes, void** memory,
                                   trtar_owner** owner);

/* A stream and a thread for each rank of a session, and one block of pinned memory. */
typedef struct trtar_runner trtar_runner;

/* A launch of `graph`, or if that is 0 a copy of `planes` of `rows` of `bytes`. */
typedef struct trtar_operation {
  uint64_t rank;
  uint64_t graph;
  /* If not 0, the rank first waits for its stream. */
  uint64_t waits;
  uint64_t to;
  uint64_t source;
  uint64_t bytes;
  /* 0 for the host and for the rank's own GPU, where several rows or planes must lie. */
  uint64_t to_context;
  uint64_t source_context;
  uint64_t rows;
  uint64_t to_row_pitch;
  uint64_t source_row_pitch;
  uint64_t planes;
  uint64_t to_plane_pitch;
  uint64_t source_plane_pitch;
} trtar_operation;

trtar_status trtar_runner_create(trtar_runner** runner, const int* gpus, int ranks,
                                 size_t pinned_bytes, void** pinned);
void trtar_runner_destroy(trtar_runner* runner);
trtar_status trtar_runner_stream(const trtar_runner* runner, int rank, void** stream);
/* The communicator that a rank checks after its operations, and aborts if one fails. May be null.
 */
trtar_status trtar_runner_attach(trtar_runner* runner, int rank, const trtar_comm* comm);
/* Allocated and freed in the order of the rank's stream. A free waits for the end of a capture. */
trtar_status trtar_runner_allocate(trtar_runner* runner, int rank, size_t bytes, void** memory,
                                   trtar_owner** owner);
trtar_status trtar_runner_begin_capture(trtar_runner* runner, int rank);
trtar_status trtar_runner_end_capture(trtar_runner* runner, int rank, void** graph,
                                      trtar_owner** owner);
/* Has each rank's thread enqueue its operations in order, and wait for them. It returns in time for
 * a signal handler to run: unless it has failed or `has_ended`, go on with trtar_runner_wait. */
trtar_status trtar_runner_run(trtar_runner* runner, const trtar_operation* operations, size_t count,
                              int* has_ended);
trtar_status trtar_runner_wait(trtar_runner* runner, int* has_ended);

#ifdef __cplusplus
}
#endif

#endif
