// The kernels' arguments, and the memory that they share with Rust. bindgen turns this into
// src/abi/generated.rs. docs/protocol.md explains the terms.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  TRTAR_MAX_RANKS = 8,
  // The kernels' launch bound. It caps their registers, so that a multiprocessor always holds this
  // many of their threads, in blocks of any size.
  TRTAR_MAX_THREADS = 1024,
  TRTAR_MAX_WORKERS = 1024,
  TRTAR_PACKET_BYTES = 16,
  // A span is a multiple of the first, so that a warp's accesses coalesce. A staged block's share
  // of it is a multiple of the second, which is the most that a warp loads in one batch.
  TRTAR_SPAN_GRANULE = 32,
  TRTAR_TILE_GRANULE = 128,
  // A codec compresses this many packets together. In staging they have the room of one more, for
  // the groups that it cannot compress.
  TRTAR_CODEC_PACKETS = 4,
  TRTAR_CODEC_PLANES = TRTAR_CODEC_PACKETS + 1,
  // An epilogue reduces a row in chunks of this many packets, which fixes the order of its sums.
  TRTAR_CHUNK_PACKETS = 32,
  TRTAR_MAX_ROW_CHUNKS = 256,
  // The most floats to which an epilogue may reduce a chunk.
  TRTAR_MAX_PARTIALS = 3,
  // The most chunks in a tensor whose rows are spread over blocks.
  TRTAR_MAX_SPREAD_CHUNKS = 1024,
  // Two calls can be in flight, and within a call two rounds. Each of the four has its own bank.
  TRTAR_LAMPORT_BANKS = 4,
  // Staging has a place for each rank in each of two rounds, and one more for a third round's sums.
  TRTAR_STAGE_BANKS = 2,
  // A GPU serves the loads of one cache line of host memory in turn, each in over a microsecond. So
  // the words that a barrier polls have a line for each worker, for at least this many.
  TRTAR_POLLED_LINES = 64,
  // The blocks of a launch add this much in all to the `started` and `finished` counters, whatever
  // the grid. Dividing by it gives every block the same epoch, with no counter on the host, which a
  // replayed graph would not advance.
  TRTAR_CALL_WEIGHT = 1 << 16,
  // Set in the `started` counter once the group has failed.
  TRTAR_FAILED_BIT = 63,
  // The other four bits of a header's word hold the low bits of the call's epoch. Every call
  // rewrites its headers, so a stale one is exactly two calls old, and four bits tell it from a
  // fresh one.
  TRTAR_HEADER_PAYLOAD_BITS = 60,
};

enum {
  TRTAR_FAULT_NONE = 0,
  TRTAR_FAULT_TIMEOUT = 1,
  TRTAR_FAULT_MISMATCH = 2,
  TRTAR_FAULT_ABORTED = 3,
  TRTAR_FAULT_OVERLAP = 4,
  // The ranks of a fused call have passed different residuals, or different biases.
  TRTAR_FAULT_RESIDUAL = 5,
  TRTAR_FAULT_BIAS = 6,
};

// What the ranks of a call must agree on. Kernels compare it and never look inside.
typedef struct trtar_signature {
  uint64_t words[4];
} trtar_signature;

// Where a peer finds this rank's registered tensors in its own address space, or zero if they are
// not registered. Each address is divided by two, which loses nothing since elements are aligned.
typedef struct trtar_addresses {
  uint64_t input;
  uint64_t output;
} trtar_addresses;

// One vector access.
typedef struct __attribute__((aligned(16))) trtar_pair {
  uint64_t first;
  uint64_t second;
} trtar_pair;

// What a rank sends to each peer at the start of every call. Each word carries the epoch.
typedef struct __attribute__((aligned(32))) trtar_header {
  trtar_pair signature[2];
  trtar_pair addresses;
} trtar_header;

// The words that only this rank's GPU touches. They lie in its own memory whatever the transport,
// and so may take atomics. They start as zeros.
typedef struct trtar_state {
  // Every block touches the first four, so each has its own cache line.
  uint64_t started __attribute__((aligned(128)));
  uint64_t overlap_check __attribute__((aligned(128)));
  uint64_t finished __attribute__((aligned(128)));
  uint32_t failed __attribute__((aligned(128)));
  uint64_t diagnosis_began_ns;
  uint64_t running_clock;
  uint64_t checked_in_ns[TRTAR_MAX_RANKS];  // by the rank that was waited for
  uint64_t direct_calls;
  uint64_t lossless_calls;
  uint64_t int8_calls;
  uint32_t probes_read[TRTAR_MAX_RANKS];

  // Written by the workers, for each other or for a later call.
  trtar_pair partials[TRTAR_MAX_PARTIALS][TRTAR_MAX_SPREAD_CHUNKS] __attribute__((aligned(128)));
  uint64_t barriers_reached[TRTAR_MAX_WORKERS];
  uint64_t plan_clocks[TRTAR_MAX_WORKERS];
} trtar_state;

// The words that peers write, each at the index of its own rank. That is the last index, except in
// `waits_for`, where it is the first, and in `samples`. They start as zeros.
typedef struct trtar_control {
  trtar_header headers[2][TRTAR_MAX_RANKS] __attribute__((aligned(128)));
  // Every line holds the same codes.
  uint32_t fault_codes[TRTAR_POLLED_LINES][32];
  uint32_t waits_for[TRTAR_MAX_RANKS][TRTAR_MAX_RANKS];
  uint32_t probes[TRTAR_MAX_RANKS];
  // The owner's rank plus one, which it writes at set-up for the peers' probes to read.
  uint32_t owner;
  // The samples of a fused call's residual and bias, with a word for each lane.
  uint64_t samples[2][TRTAR_MAX_RANKS][TRTAR_CHUNK_PACKETS] __attribute__((aligned(128)));
  // The two workers that share a line are half of the largest grid apart.
  uint64_t barriers[TRTAR_MAX_WORKERS / 2][2][TRTAR_MAX_RANKS] __attribute__((aligned(128)));
  uint64_t plan_signals[TRTAR_MAX_WORKERS][TRTAR_MAX_RANKS];
} trtar_control;

// How a failure reaches the host. It lies in pinned memory, so reading it takes no CUDA call.
typedef struct trtar_report {
  uint32_t abort_requested;
  // Written once, after the fields below, which are valid only once it is set.
  uint32_t fault;
  uint32_t culprits;  // a bit for each rank
  uint64_t call;
  trtar_signature ours;
  trtar_signature theirs;
} trtar_report;

// The part of a launch that is the same for every call of a communicator. The constant cache is
// cold at each launch, so what a short call reads comes first, in as few lines as possible.
typedef struct trtar_group {
  trtar_state* state;
  uint32_t rank;
  uint32_t world_size;
  uint32_t lamport_bank_packets;
  // Whether the controls, the Lamport buffers and staging lie in host memory: the transport shm.
  uint32_t in_host_memory;
  // Indexed by distance around the ring: 0 is this rank, and 1 the next. An unrolled loop over the
  // peers then indexes with constants, and no two ranks start on the same peer.
  void* lamport[TRTAR_MAX_RANKS];
  trtar_control* own;                        // `controls[rank]`, without the registers to index it
  trtar_control* controls[TRTAR_MAX_RANKS];  // by rank
  void* stage[TRTAR_MAX_RANKS];              // by distance
  uint32_t stage_place_packets;
  trtar_report* report;
  uint64_t timeout_ns;
} trtar_group;

typedef struct trtar_call_args {
  const void* input;
  void* output;
  uint64_t bytes;
  // A round moves `span` packets for each shard of the tensor.
  uint32_t span;
  uint32_t rounds;
  // Whether to trigger PDL at once. That is safe only if the next kernel's blocks cannot take the
  // room that a peer on the same GPU still needs.
  uint32_t early_trigger;
  // Whether the call triggers early and has exactly one packet for each worker thread, so that no
  // loop is needed.
  uint32_t one_pass;
  // What the overlap check tells launches apart by: a hash of the tensors and the stream, above 16
  // low bits that hold 1.
  uint64_t mark;
  trtar_signature signature;
  trtar_group group;
  trtar_addresses addresses[TRTAR_MAX_RANKS];  // as each rank maps them
} trtar_call_args;

enum { TRTAR_EPILOGUE_RMS_NORM, TRTAR_EPILOGUE_LAYER_NORM };

// The scale of an FP8 output, prepared so that dividing by it takes no division. Both it and the
// dividend are multiplied by a power of two, which keeps every step of that from underflowing.
typedef struct trtar_divisor {
  float value;
  float inverse;
  float power_of_two;
} trtar_divisor;

// Only the code in cpp/epilogues reads these. What every call reads comes first.
typedef struct trtar_epilogue_args {
  uint32_t kind;
  // Whether the weight and the shift are float32 beside 16-bit tensors.
  uint32_t wide_parameters;
  uint32_t hidden;
  float inverse_hidden;
  float eps;
  float weight_offset;       // -0.0 for none, which changes no weight
  float inverse_last_chunk;  // of its count of elements
  trtar_divisor out_scale;   // zeros unless the output is FP8
  const void* residual;
  const void* weight;
  const void* bias;   // or null
  const void* shift;  // or null
} trtar_epilogue_args;

// For an all-reduce of rows, which an epilogue finishes.
typedef struct trtar_fused_args {
  trtar_call_args call;  // whose output is the epilogue's
  void* new_residual;
  uint32_t rows;
  uint32_t row_bytes;
  uint32_t row_chunks;
  uint32_t tile_rows;  // of a block, in a round
  trtar_epilogue_args epilogue;
} trtar_fused_args;

// For an exchange. Each row of a tensor has either one piece, or one piece for each rank.
typedef struct trtar_exchange_args {
  trtar_call_args call;
  uint64_t rows;
  uint64_t piece_bytes;
  // Whether the input has one piece a row, which goes to every rank.
  uint32_t gathers;
} trtar_exchange_args;

// The rows of a weight that a warp takes at once, and the most tokens that it takes with them.
enum { TRTAR_PRODUCT_TILE_ROWS = 32, TRTAR_PRODUCT_TOKENS = 64 };
// Every block of a product norms the whole input, which for more tokens takes longer than the
// weight.
enum { TRTAR_NORMED_TOKENS = 32 };
// A product's block on a GPU. Its shared memory holds two steps of the most tokens, and is within
// the 99 KiB that every GPU since Ampere allows. Two such blocks fit on a multiprocessor of Hopper,
// so the next kernel can start beside this one.
enum { TRTAR_PRODUCT_THREADS = 256, TRTAR_PRODUCT_SHARED_BYTES = 98 * 1024 };

// How a product's block divides its shared memory. products/pipeline.h has the terms.
typedef struct trtar_stages {
  uint32_t count;
  uint32_t bytes;   // of each
  uint32_t groups;  // of eight tokens: 1, 2, 4 or 8
} trtar_stages;

// An input of `tokens` x `depth`, times the transpose of a weight of `width` x `depth`.
typedef struct trtar_product {
  const void* input;
  const void* weight;
  const void* gate;  // a second weight, or null
  uint32_t tokens;
  uint32_t depth;
  uint32_t width;
  // Each block of a launch takes 2^log_tiles tiles. A wider product takes several launches.
  uint32_t first_tile;
  uint32_t log_tiles;
  // Whether every row of `depth` elements is aligned to a packet.
  uint32_t is_whole;
  // These follow from the above. As constants, they take no registers and no instructions.
  uint32_t row_bytes;
  uint32_t pitch;      // the bytes of a row in a step
  uint32_t pass_step;  // the bytes from a lane's row in one pass of copies to that in the next
  trtar_stages stages;
} trtar_product;

typedef struct trtar_matmul_args {
  trtar_product product;
  const void* bias;        // or null
  const void* residual;    // or null
  uint32_t block_offsets;  // in the Lamport buffer
  uint32_t two_shot;
  // Whether every row of `width` elements is aligned to a packet.
  uint32_t has_whole_output;
  trtar_call_args call;
} trtar_matmul_args;

enum {
  TRTAR_ACTIVATION_IDENTITY,
  TRTAR_ACTIVATION_SILU,
  TRTAR_ACTIVATION_GELU,
  TRTAR_ACTIVATION_GELU_TANH
};

typedef struct trtar_norm_matmul_args {
  trtar_product product;
  uint32_t kind;  // of epilogue
  // Whether the norm's weight and shift are float32.
  uint32_t wide_parameters;
  uint32_t activation;
  float inverse_depth;
  float eps;
  float weight_offset;
  const void* norm_weight;
  const void* shift;      // or null
  const void* bias;       // or null
  const void* gate_bias;  // or null
  void* output;
  trtar_stages normed_stages;  // for `NormedInput`
} trtar_norm_matmul_args;

// For the activation behind a product that is a kernel of its own. The rows have `width` elements.
typedef struct trtar_activation_args {
  const void* product;
  const void* gate;       // its product, or null
  const void* bias;       // or null
  const void* gate_bias;  // or null
  void* output;
  uint32_t tokens;
  uint32_t width;
  uint32_t activation;
} trtar_activation_args;

enum {
  TRTAR_PLAN_INPUT,
  TRTAR_PLAN_OUTPUT,
  TRTAR_PLAN_SCRATCH,
  TRTAR_PLAN_SEND_SLOTS,
  TRTAR_PLAN_RECEIVE_SLOTS,
  TRTAR_PLAN_SPACES
};
enum { TRTAR_PLAN_REDUCE_COPY, TRTAR_PLAN_SIGNAL, TRTAR_PLAN_WAIT };
// The most steps and operands that a block may have on the fast path, which keeps them in shared
// memory.
enum { TRTAR_FAST_PLAN_STEPS = 32, TRTAR_FAST_PLAN_OPERANDS = 72 };

// A chunk in one of a rank's spaces. For a slot that this rank receives in, `rank` is the sender.
// The operand of a wait names a signal instead, with the block in `space` and the number in
// `index`.
typedef struct __attribute__((aligned(4))) trtar_plan_operand {
  uint8_t space;
  uint8_t rank;
  uint16_t index;
} trtar_plan_operand;

typedef struct __attribute__((aligned(16))) trtar_plan_step {
  uint8_t kind;
  uint8_t ranks;  // a bit for each rank that a signal goes to
  // The step's operands are its sources and then its targets. A reduce-copy writes the sum of its
  // sources to each target.
  uint16_t sources;
  uint16_t targets;
  // How many consecutive chunks a reduce-copy covers in every operand, or the number of a signal.
  uint16_t count;
  // The part of each chunk that is moved, in fractions of the plan's `whole`.
  uint16_t from;
  uint16_t to;
  uint32_t first_operand;
} trtar_plan_step;

typedef struct trtar_plan_block {
  const trtar_plan_step* steps;
  const trtar_plan_operand* operands;
  uint32_t step_count;
  uint32_t operand_count;
} trtar_plan_block;

typedef struct trtar_plan_args {
  trtar_call_args call;  // whose span is the slices of all replicas
  const trtar_plan_block* code;
  uint32_t columns;  // the packets of a chunk
  uint32_t slice;
  uint32_t blocks;  // of a replica
  uint32_t input_chunks;
  uint32_t output_chunks;
  uint32_t scratch_chunks;
  uint32_t slots;
  uint32_t signals;  // the most of any block
  uint32_t whole;
  uint32_t touches_peer_tensors;
  uint32_t fast_path;  // the same on every rank
} trtar_plan_args;

typedef struct trtar_step_args {
  const void* input;
  void* output;
  uint64_t count;
  uint32_t layer;
  uint32_t rank;
} trtar_step_args;

// The codes of `DType`.
enum { TRTAR_SOAK_FLOAT16 = 0, TRTAR_SOAK_BFLOAT16 = 1, TRTAR_SOAK_FLOAT32 = 2 };

// What a piece holds, if it is not the terms of the rank with that number: values that all ranks
// share, the sum of the ranks' terms, or that sum plus the shared values of the next series.
enum { TRTAR_SOAK_SHARED = 253, TRTAR_SOAK_SUM = 254, TRTAR_SOAK_NEW_RESIDUAL = 255 };

// A block's share of a tensor, or a guard between two. Its values are a stretch of a series, which
// follows from the seed. It is filled with them before the calls, or checked after them, or both.
typedef struct trtar_soak_piece {
  void* at;
  uint32_t count;
  uint32_t series;
  uint32_t first;
  float tolerance;  // zero unless the codec int8 has rounded the values
  uint8_t dtype;
  uint8_t any_order;
  uint8_t source;
  bool filled;
  bool checked;
} trtar_soak_piece;

// A fused call's normed output, which is checked against its other tensors.
typedef struct trtar_soak_norm {
  const void* normed;
  const void* new_residual;
  const void* weight;
  const void* shift;  // null for RMSNorm
  uint32_t rows;
  uint32_t hidden;
  float eps;
  float weight_offset;
  float out_scale;  // zero unless the output is FP8
  uint8_t dtype;
  uint8_t weight_dtype;
} trtar_soak_norm;

typedef struct trtar_soak_args {
  const trtar_soak_piece* pieces;
  const trtar_soak_norm* norms;
  uint64_t* right;
  uint32_t piece_count;
  uint32_t norm_count;
  uint32_t seed;
  uint32_t world_size;
} trtar_soak_args;

// Host memory that shows how far NCCL's calls have got, replayed ones too.
typedef struct trtar_progress {
  // Counts one before and one after each call, so it is odd while a call runs.
  uint64_t marks;
  trtar_signature latest;
  // Set if a call starts before the last has ended, since that would make the count even again.
  uint64_t overlapped;
} trtar_progress;

typedef struct trtar_progress_args {
  uint64_t* count;  // in device memory, since atomics on host memory may be missing
  trtar_progress* progress;
  uint64_t ends;  // 0 before the call, and 1 after it
  trtar_signature signature;
} trtar_progress_args;
