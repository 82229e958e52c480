// run_engine ENGINE GPU INPUT OUTPUT: runs one rank's engine, among the ranks of any launcher.
//
// The engine has a float32 input "x" and a float32 output "y", of fixed shapes. INPUT and OUTPUT
// are files of their raw bytes. GPU is taken modulo the number of GPUs, so that ranks can share
// one. docs/tutorial.md says how to compile and run it.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <memory>

#include "common.h"

using namespace nvinfer1;

// Device memory for one of the engine's inputs or outputs.
struct Tensor {
  Tensor(const ICudaEngine& engine, const std::string& name) {
    const Dims shape = engine.getTensorShape(name.c_str());
    require(shape.nbDims >= 0 && engine.getTensorDataType(name.c_str()) == DataType::kFLOAT,
            "the engine has no float32 tensor " + name);
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      require(shape.d[axis] >= 0, "the shape of " + name + " is not fixed");
      bytes *= shape.d[axis];
    }
    check(cudaMalloc(&data, bytes));
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() { cudaFree(data); }

  void* data = nullptr;
  size_t bytes = sizeof(float);
};

// Returns the bytes of "y". The README quotes the part from the communicator to the wait.
std::string infer(ICudaEngine& engine, int gpu, const std::string& input) {
  const Tensor x(engine, "x"), y(engine, "y");
  require(input.size() == x.bytes, "the input must have " + std::to_string(x.bytes) + " bytes");
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  check(cudaMemcpyAsync(x.data, input.data(), x.bytes, cudaMemcpyHostToDevice, stream));

  trtar_comm* comm;  // This process joins the ranks that mpirun, srun or torchrun started.
  check(trtar_comm_create_from_env(&comm, gpu, /*options=*/nullptr));
  std::unique_ptr<trtar_comm, void (*)(trtar_comm*)> owner(comm, trtar_comm_destroy);
  check(trtar_comm_bind(comm, "tp"));  // The AllReduce layers of new contexts will use it.

  std::unique_ptr<IExecutionContext> context(engine.createExecutionContext());
  require(context && context->setTensorAddress("x", x.data) &&
              context->setTensorAddress("y", y.data) && context->enqueueV3(stream),
          "TensorRT could not run the engine");
  check(trtar_comm_synchronize(comm, stream));  // A silent or disagreeing rank is an error here.

  std::string output(y.bytes, '\0');
  check(cudaMemcpy(output.data(), y.data, y.bytes, cudaMemcpyDeviceToHost));
  check(cudaStreamDestroy(stream));
  return output;
}

void run(const char* engine_path, int gpu, const char* input_path, const char* output_path) {
  static Logger logger;
  // An engine names its plugins, and TensorRT looks them up in its registry while loading it.
  check(trtar_register_plugins());
  const std::string serialized = read_file(engine_path), input = read_file(input_path);

  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  gpu %= gpus;
  check(cudaSetDevice(gpu));

  // This is createInferRuntime(logger), but with the library's version in place of the headers',
  // so that the headers of 8.6.1 serve the 8.6.0 library that PyPI has.
  std::unique_ptr<IRuntime> runtime(
      static_cast<IRuntime*>(createInferRuntime_INTERNAL(&logger, getInferLibVersion())));
  require(runtime != nullptr, "TensorRT made no runtime");
  std::unique_ptr<ICudaEngine> engine(
      runtime->deserializeCudaEngine(serialized.data(), serialized.size()));
  require(engine != nullptr, std::string("cannot load ") + engine_path);

  const std::string output = infer(*engine, gpu, input);
  write_file(output_path, output.data(), output.size());
}

int main(int argc, char** argv) {
  return exit_status_of([&] {
    require(argc == 5, "usage: run_engine ENGINE GPU INPUT OUTPUT");
    run(argv[1], std::stoi(argv[2]), argv[3], argv[4]);
  });
}
