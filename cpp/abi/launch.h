// What Rust and the kernels share. bindgen turns this into src/abi/generated.rs.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
  TRTAR_MAX_RANKS = 8,
  // Every multiprocessor has the registers for this many, in blocks of any size.
  TRTAR_MAX_THREADS = 1024,
  TRTAR_MAX_WORKERS = 1024,
  TRTAR_PACKET_BYTES = 16,
  // Spans are whole warps of packets, and a staged block's tile is whole batches of warps.
  TRTAR_SPAN_GRANULE = 32,
  TRTAR_TILE_GRANULE = 128,
  // A row is normed in chunks of this many packets, which fixes the order of its sum of squares.
  TRTAR_CHUNK_PACKETS = 32,
  TRTAR_MAX_ROW_CHUNKS = 256,
  // The most chunks in a tensor whose rows are spread over blocks.
  TRTAR_MAX_SPREAD_CHUNKS = 1024,
  // Two calls and, within a call, two rounds can be in flight.
  TRTAR_LAMPORT_BANKS = 4,
  // Staging has a place for each rank in each of two rounds.
  TRTAR_STAGE_BANKS = 2,
  // The blocks of a launch add up to this on the `started` and `finished` counters, whatever the
  // grid. So every block reads the same call number, from a counter that no host code advances.
  TRTAR_CALL_WEIGHT = 1 << 16,
  // Set in the `started` counter once the group has failed.
  TRTAR_FAILED_BIT = 63,
  // The rest of a header's word holds the low bits of the call's epoch. Every call rewrites its
  // headers, so a stale one is two calls old, and four bits tell it from a fresh one.
  TRTAR_HEADER_PAYLOAD_BITS = 60,
};

enum {
  TRTAR_FAULT_NONE = 0,
  TRTAR_FAULT_TIMEOUT = 1,
  TRTAR_FAULT_MISMATCH = 2,
  TRTAR_FAULT_ABORTED = 3,
  TRTAR_FAULT_OVERLAP = 4,
};

// What the ranks of a call must agree on. Kernels compare it and never look inside.
typedef struct trtar_signature {
  uint64_t words[2];
} trtar_signature;

// Where a peer finds a rank's tensors in its own address space, halved so as to fit a header. Zero
// if they are not registered.
typedef struct trtar_addresses {
  uint64_t input;
  uint64_t output;
} trtar_addresses;

// One vector access.
typedef struct __attribute__((aligned(16))) trtar_pair {
  uint64_t first;
  uint64_t second;
} trtar_pair;

// What a rank tells each peer at the start of every call, stamped.
typedef struct trtar_header {
  trtar_pair signature;
  trtar_pair addresses;
} trtar_header;

// The head of a rank's workspace, zero at first.
typedef struct trtar_control {
  // Written by this rank alone.
  uint64_t started __attribute__((aligned(128)));
  uint64_t overlap_check __attribute__((aligned(128)));
  uint64_t finished __attribute__((aligned(128)));
  uint32_t failed __attribute__((aligned(128)));
  uint64_t diagnosis_began_ns;
  uint64_t running_clock;
  uint64_t direct_calls;

  // Written by peers. The sender's rank is the last index, but the first of `waits_for`.
  trtar_header headers[2][TRTAR_MAX_RANKS] __attribute__((aligned(128)));
  uint32_t fault_codes[TRTAR_MAX_RANKS];
  uint32_t waits_for[TRTAR_MAX_RANKS][TRTAR_MAX_RANKS];
  uint32_t probes[TRTAR_MAX_RANKS];
  uint64_t barriers[TRTAR_MAX_WORKERS][TRTAR_MAX_RANKS] __attribute__((aligned(128)));
  uint64_t plan_signals[TRTAR_MAX_WORKERS][TRTAR_MAX_RANKS];

  // Written by this rank's workers, for each other or for a later call.
  trtar_pair chunk_squares[TRTAR_MAX_SPREAD_CHUNKS];
  uint64_t plan_clocks[TRTAR_MAX_WORKERS];
} trtar_control;

// Host memory that kernels can reach, so that reading it takes no CUDA call.
typedef struct trtar_report {
  uint32_t abort_requested;
  // Written once, after the fields below.
  uint32_t fault;
  uint32_t culprits;  // a bit for each rank
  uint64_t call;
  trtar_signature ours;
  trtar_signature theirs;
} trtar_report;

// The part of a launch that is the same for every call of a communicator.
typedef struct trtar_group {
  uint32_t rank;
  uint32_t world_size;
  uint32_t lamport_bank_packets;
  uint32_t stage_place_packets;
  // By distance round the ring: 0 is this rank, 1 the next. Unrolled loops then index it with
  // constants, and no two ranks start on the same peer.
  void* lamport[TRTAR_MAX_RANKS];
  void* stage[TRTAR_MAX_RANKS];              // by distance
  trtar_control* controls[TRTAR_MAX_RANKS];  // by rank
  trtar_control* own;                        // a constant operand, where an index takes registers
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
  // Whether the stream's next kernel may take its place on the GPU before the peers are heard from.
  uint32_t early_trigger;
  // Whether there is one round, and its span has exactly a packet for each worker thread.
  uint32_t one_pass;
  // Differs between launches that could run at once.
  uint64_t mark;
  trtar_signature signature;
  trtar_group group;
  trtar_addresses addresses[TRTAR_MAX_RANKS];  // by the rank that each is for
} trtar_call_args;

typedef struct trtar_norm_args {
  trtar_call_args call;  // whose output is the normed tensor
  const void* residual;
  const void* weight;
  const void* bias;  // or null
  void* new_residual;
  uint64_t rows;
  uint32_t row_bytes;
  uint32_t row_chunks;
  uint32_t tile_rows;  // of a block, in a round
  float inverse_hidden;
  float eps;
} trtar_norm_args;

// An all-gather, a reduce-scatter or an all-to-all. Each row of a tensor has one piece, or one for
// each rank.
typedef struct trtar_exchange_args {
  trtar_call_args call;
  uint64_t rows;
  uint64_t piece_bytes;
  // Whether the input has one piece a row, which goes to every rank.
  uint32_t gathers;
} trtar_exchange_args;

enum {
  TRTAR_PLAN_INPUT,
  TRTAR_PLAN_OUTPUT,
  TRTAR_PLAN_SCRATCH,
  TRTAR_PLAN_SEND_SLOTS,
  TRTAR_PLAN_RECEIVE_SLOTS,
  TRTAR_PLAN_SPACES
};
enum { TRTAR_PLAN_REDUCE_COPY, TRTAR_PLAN_SIGNAL, TRTAR_PLAN_WAIT };
// The most that a block has, if its plan is to run as a fast-path call.
enum { TRTAR_FAST_PLAN_STEPS = 32, TRTAR_FAST_PLAN_OPERANDS = 72 };

// A chunk in a space of a rank. An inbox is the reader's own Lamport buffer, and `rank` its sender.
// For an await it is a signal instead, with the block in `space` and the number in `index`.
typedef struct __attribute__((aligned(4))) trtar_plan_operand {
  uint8_t space;
  uint8_t rank;
  uint16_t index;
} trtar_plan_operand;

typedef struct __attribute__((aligned(16))) trtar_plan_step {
  uint8_t kind;
  uint8_t ranks;  // that a signal goes to, a bit for each
  // Of the operands, in this order. A move writes the sum of its sources to each target.
  uint16_t sources;
  uint16_t targets;
  // The chunks of a move, each one on from the last in every operand. Or the number of a signal.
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

enum { TRTAR_SOAK_FLOAT16 = 0, TRTAR_SOAK_BFLOAT16 = 1, TRTAR_SOAK_FLOAT32 = 2 };

// A block's share of one call's tensors. With no output it is a guard, which must stay as it is.
typedef struct trtar_soak_piece {
  void* input;
  const void* output;
  uint32_t count;
  uint16_t dtype;
  uint16_t any_order;
} trtar_soak_piece;

typedef struct trtar_soak_args {
  const trtar_soak_piece* pieces;
  uint64_t* right;
  uint32_t piece_count;
  uint32_t seed;
  uint32_t rank;
  uint32_t world_size;
} trtar_soak_args;

// Host memory that shows how far NCCL's calls have got, replayed ones too.
typedef struct trtar_progress {
  // One before and one after each call, so odd while one runs.
  uint64_t marks;
  trtar_signature latest;
  // Set by a call that starts before the last has ended, which would even out the marks.
  uint64_t overlapped;
} trtar_progress;

typedef struct trtar_progress_args {
  uint64_t* count;  // on the device, which cannot count in host memory
  trtar_progress* progress;
  uint64_t ends;  // 0 before the call, and 1 after it
  trtar_signature signature;
} trtar_progress_args;
