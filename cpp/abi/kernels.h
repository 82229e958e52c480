// How the compiled kernels describe themselves to Rust. The build writes one `trtar_family` for
// each row of src/kernels/table.rs.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef void (*trtar_host_kernel)(const void* args);

typedef struct trtar_kernel {
  const char* symbol;  // in the family's fatbin
  trtar_host_kernel on_host;
  int32_t dtype;          // the code of a `DType`, or -1 for none
  uint32_t shared_bytes;  // that a launch on a GPU asks for
  uint32_t ranks;         // the world size that it is specialised for, or 0 for any
} trtar_kernel;

typedef struct trtar_family {
  const trtar_kernel* kernels;
  uint32_t count;
  // The rest is zero unless it is a collective. See protocol/collective.h.
  bool is_collective;
  bool sharded;
  uint32_t slots_per_rank;
} trtar_family;
