// The shim's C interface. Rust describes a plugin as a table of functions, and the shim wraps that
// in TensorRT's classes. No function here throws or unwinds, in either direction.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// TensorRT's own numbering, checked in tensorrt/creator.h.
enum {
  TRTAR_TRT_FLOAT32 = 0,
  TRTAR_TRT_FLOAT16 = 1,
  TRTAR_TRT_FP8 = 6,
  TRTAR_TRT_BFLOAT16 = 7,
};
enum {
  TRTAR_FIELD_FLOAT32 = 1,
  TRTAR_FIELD_FLOAT64 = 2,
  TRTAR_FIELD_INT8 = 3,
  TRTAR_FIELD_INT16 = 4,
  TRTAR_FIELD_INT32 = 5,
  TRTAR_FIELD_CHAR = 6,
  TRTAR_FIELD_BYTES = 8,
  TRTAR_FIELD_INT64 = 10,
};
enum {
  TRTAR_LOG_ERROR = 1,
  TRTAR_LOG_WARNING = 2,
  TRTAR_LOG_INFO = 3,
  TRTAR_LOG_VERBOSE = 4,
};

// Laid out as nvinfer1::PluginField.
typedef struct trtar_field {
  const char* name;
  const void* data;
  int32_t type;
  int32_t length;
} trtar_field;

typedef struct trtar_bytes {
  const uint8_t* data;
  size_t size;
} trtar_bytes;

typedef struct trtar_tensor {
  int32_t type;
  bool linear;
  int32_t axes;
  int64_t shape[8];
} trtar_tensor;

enum { TRTAR_MAX_INPUTS = 7, TRTAR_MAX_OUTPUTS = 2 };

typedef struct trtar_operands {
  trtar_tensor tensors[TRTAR_MAX_INPUTS];
  const void* inputs[TRTAR_MAX_INPUTS];
  void* outputs[TRTAR_MAX_OUTPUTS];
  void* stream;
  void* scratch;
} trtar_operands;

// Along `axis`, an output's extent is the input's * times / over. An axis of -1 means the same
// shape. If `rows_of` is not 0, it is the first extent of the input with that index instead.
typedef struct trtar_scaling {
  int32_t axis;
  int32_t times;
  int32_t over;
  int32_t rows_of;
} trtar_scaling;

typedef struct trtar_plugin trtar_plugin;

// A plugin whose outputs have the first input's shape, scaled. Functions that fail log why, and
// return null or false.
typedef struct trtar_plugin_class {
  const char* name;
  const char* version;
  const char* space;
  const trtar_field* fields;
  int32_t field_count;
  int32_t output_count;

  trtar_plugin* (*create)(const trtar_field* fields, int32_t count, bool building);
  trtar_plugin* (*deserialize)(trtar_bytes state, bool building);
  trtar_plugin* (*clone)(const trtar_plugin*);
  void (*destroy)(trtar_plugin*);
  // The serialised plugin, and its text for logs and the timing cache. Both stay valid until the
  // plugin is configured or destroyed.
  trtar_bytes (*state)(const trtar_plugin*);
  const char* (*description)(const trtar_plugin*);

  bool (*accepts)(int32_t inputs, int32_t outputs);
  // Checks the inputs' types as the network declares them, and notes them for `supports`.
  bool (*declare_types)(trtar_plugin*, const int32_t* types, int32_t inputs);
  int32_t (*output_type)(const trtar_plugin*, int32_t output, int32_t first_input_type);
  // Whether the tensor at `position` suits those before it. The outputs follow the inputs.
  bool (*supports)(const trtar_plugin*, const trtar_tensor* tensors, int32_t position,
                   int32_t inputs);
  // Checks the inputs, as far as their shapes are known, and notes how many there are.
  bool (*configure)(trtar_plugin*, const trtar_tensor* tensors, int32_t inputs);
  int32_t (*input_count)(const trtar_plugin*);
  trtar_scaling (*scaling)(const trtar_plugin*, int32_t axes);
  // Enough for these inputs, and for any smaller ones.
  size_t (*scratch_bytes)(const trtar_plugin*, const trtar_tensor* tensors, int32_t inputs);
  void (*attach)(trtar_plugin*);
  void (*detach)(trtar_plugin*);
  bool (*enqueue)(const trtar_plugin*, const trtar_operands* operands);
} trtar_plugin_class;

// ---- Creators, which are never destroyed.

typedef struct trtar_creator trtar_creator;

// `interface` is 2 for IPluginV2DynamicExt or 3 for IPluginV3. Null if the headers lack it.
trtar_creator* trtar_creator_create(const trtar_plugin_class* plugin_class, int32_t interface);

// ---- The TensorRT in this process.

int32_t trtar_trt_header_major(void);
// How many registries took the creator or had it already. With `load`, TensorRT is loaded if
// absent.
int32_t trtar_trt_register(trtar_creator* creator, const trtar_plugin_class* of, bool load);
void trtar_trt_deregister(trtar_creator* creator);
void trtar_trt_set_logger_finder(void* finder);
// False if TensorRT has no logger yet. `in_plugin_method` says that TensorRT has called a plugin on
// this thread: only then may its logger finder be asked.
bool trtar_trt_log(int32_t severity, const char* message, bool in_plugin_method);

// ---- Chains of plugin layers, for `trt-allreduce chain`.

typedef struct trtar_layer_spec {
  trtar_creator* creator;
  const trtar_field* fields;
  int32_t field_count;
} trtar_layer_spec;

typedef struct trtar_io {
  const void* input;
  void* output;
  void* stream;
} trtar_io;

typedef struct trtar_engine trtar_engine;
typedef struct trtar_layer trtar_layer;
typedef void (*trtar_sink)(void* context, trtar_bytes bytes);

// Loads the full TensorRT that the headers describe, and gives its getInferLibVersion(), or 0.
int32_t trtar_engine_open_library(void);
bool trtar_engine_build(const trtar_layer_spec* layers, size_t count, int32_t type,
                        int64_t max_elements, trtar_sink sink, void* context);
trtar_engine* trtar_engine_load(trtar_bytes serialized);
size_t trtar_engine_memory_bytes(const trtar_engine* engine);
// `memory` holds the tensors between layers, and outlives the engine.
bool trtar_engine_create_context(trtar_engine* engine, void* memory);
bool trtar_engine_resize(trtar_engine* engine, int64_t elements);
bool trtar_engine_enqueue(trtar_engine* engine, const trtar_io* io);
void trtar_engine_destroy(trtar_engine* engine);

// For use without TensorRT: calls one plugin's vtables as TensorRT would, from building to
// attaching it to an execution context.
trtar_layer* trtar_layer_create(const trtar_layer_spec* spec, int32_t interface, int32_t type,
                                int64_t max_elements);
bool trtar_layer_resize(trtar_layer* layer, int64_t elements);
bool trtar_layer_enqueue(trtar_layer* layer, const trtar_io* io);
void trtar_layer_destroy(trtar_layer* layer);

#ifdef __cplusplus
}
#endif
