// Checks and times collectives under the same rules, and prints a line of JSON for each job and
// size. Before each it prints `# JOB BYTES`, so that a caller knows where a failure struck.
#include <algorithm>
#include <csignal>
#include <sstream>

#include "data.h"
#include "harness.h"
#include "link.h"

namespace {

constexpr char kUsage[] =
    R"(usage: side_by_side [--smoke] [--profile] [--skip=N] RANKS BYTES,BYTES... JOB...
  --smoke    a few calls of each, to see that all runs; the times mean little
  --profile  marks a replay of each as the range for ncu
  --skip     leaves out the first N sizes of the first job
  RANKS      2, 4 or 8
  BYTES      whole tokens of 8192 bytes; the wide norm's tokens are half as long again
  JOB        SETTING:LIBRARY:OPERATION:ALGORITHM:MODE, such as plain:ours:all-reduce:auto:1
  SETTING    plain, product, chained, sum-DEPTH or mlp-INNER, and those two with -skinny; with any
             but plain and chained, all jobs run in green contexts
  LIBRARY    ours, sglang, tensorrt-llm, vllm, flashinfer, nccl, or floor for a copy or the link
  OPERATION  all-reduce, norm, layer-norm, fp8-norm, wide-norm, all-gather, reduce-scatter or
             all-to-all
benches/jobs.py has each library's algorithms and modes.)";

template <typename Value>
Value look_up(const std::map<std::string, Value>& known, const std::string& name) {
  const auto found = known.find(name);
  if (found == known.end()) die("what is " + name + "?\n" + kUsage);
  return found->second;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

struct Job {
  explicit Job(const std::string& text) : text(text) {
    const std::vector<std::string> parts = split(text, ':');
    if (parts.size() != 5) die(kUsage);
    setting = parts[0], library = parts[1], operation = parts[2], algorithm = parts[3];
    mode = std::atoi(parts[4].c_str());
  }

  bool bfloat16() const { return operation == "wide-norm" || is_skinny(setting); }
  std::string contender() const { return text.substr(setting.size()) + (bfloat16() ? "+" : ""); }
  size_t bytes_for(size_t size) const {
    return operation == "wide-norm" ? size / kHidden * kWideHidden : size;
  }

  std::string text, setting, library, operation, algorithm;
  int mode;
};

std::unique_ptr<Contender> make_contender(const Job& job, const Ranks& ranks, size_t max_bytes) {
  const auto make = look_up<decltype(&make_ours)>({{"ours", make_ours},
                                                   {"sglang", make_sglang},
                                                   {"tensorrt-llm", make_tensorrt_llm},
                                                   {"vllm", make_vllm},
                                                   {"flashinfer", make_flashinfer},
                                                   {"nccl", make_nccl}},
                                                  job.library);
  const auto operation = look_up<Operation>({{"all-reduce", Operation::kAllReduce},
                                             {"norm", Operation::kNorm},
                                             {"layer-norm", Operation::kLayerNorm},
                                             {"fp8-norm", Operation::kFp8Norm},
                                             {"wide-norm", Operation::kWideNorm},
                                             {"all-gather", Operation::kAllGather},
                                             {"reduce-scatter", Operation::kReduceScatter},
                                             {"all-to-all", Operation::kAllToAll}},
                                            job.operation);
  return make({ranks.streams(), ranks.share(), max_bytes, operation, job.algorithm, job.mode,
               job.bfloat16()});
}

// The best rate of a large copy, counting bytes read and bytes written.
double copy_bytes_a_microsecond() {
  constexpr size_t kBytes = size_t{2} << 30;
  Arena arena;
  char *from = arena.device_zeros(kBytes), *to = arena.device_zeros(kBytes);
  draw_signs(from, kBytes / 2, 0, 0, 1);
  cudaEvent_t start, stop;
  CUDA(cudaEventCreate(&start));
  CUDA(cudaEventCreate(&stop));
  double best = 0;
  for (int sample = 0; sample < 5; ++sample) {
    float milliseconds;
    CUDA(cudaEventRecord(start));
    CUDA(cudaMemcpyAsync(to, from, kBytes, cudaMemcpyDeviceToDevice));
    CUDA(cudaEventRecord(stop));
    CUDA(cudaEventSynchronize(stop));
    CUDA(cudaEventElapsedTime(&milliseconds, start, stop));
    best = std::max(best, 2.0 * kBytes / (milliseconds * 1e3));
  }
  return best;
}

class Runner {
 public:
  Runner(int ranks, bool partitioned, const Options& options, size_t max_size)
      : ranks_(ranks, partitioned), harness_(ranks_, options), max_size_(max_size) {
    CUDA(cudaGetDeviceProperties(&card_, 0));
  }

  void run(const Job& job, size_t size) {
    std::printf("# %s %zu\n", job.text.c_str(), size);
    const Deadline deadline(Deadline::kSetUp);
    const size_t bytes = job.bytes_for(size);
    if (job.library == "floor" && job.algorithm == "link") {
      // Together the ranks read 2 (N - 1) tensors from host memory, and write N.
      static const LinkRates rates = measure_link();
      const double writes = ranks_.streams().size(), reads = 2 * (writes - 1);
      const double floor = std::max(reads / rates.read, (reads + writes) / 2 / rates.duplex);
      return print(job, bytes, {floor * bytes, 0, 0, {}});
    }
    if (job.library == "floor") {
      static const double rate = copy_bytes_a_microsecond();
      return print(job, bytes, {2.0 * ranks_.streams().size() * bytes / rate, 0, 0, {}});
    }
    if (job.contender() != contender_name_) {
      contender_.reset();
      contender_ = make_contender(job, ranks_, job.bytes_for(max_size_));
      contender_name_ = job.contender();
      harness_.begin_contender();
      CUDA(cudaDeviceSynchronize());
    }
    std::unique_ptr<Setting>& setting = settings_[job.setting];
    if (!setting) setting = make_setting(job.setting);
    const int tactics = contender_->resize(bytes);
    if (tactics == 0) return;
    const Measurement measured = harness_.measure(*contender_, *setting, tactics);
    print(job, bytes, measured, contender_->multiplies() ? "" : setting->kernels());
  }

 private:
  void print(const Job& job, size_t bytes, const Measurement& measured,
             const std::string& products = "") const {
    std::printf(R"({"setting": "%s", "library": "%s", "operation": "%s", "algorithm": "%s", )"
                R"("mode": %d, "ranks": %zu, "bytes": %zu, "time_us": %.3f, "producer_us": %.3f, )"
                R"("wrong": %lu, "blocks": %u, "threads": %u, "kernel": "%.80s", )"
                R"("products": "%s", "multiprocessors": %d, "card": "%s"})"
                "\n",
                job.setting.c_str(), job.library.c_str(), job.operation.c_str(),
                job.algorithm.c_str(), job.mode, ranks_.streams().size(), bytes,
                measured.pair - measured.producer, measured.producer, measured.wrong,
                measured.launch.blocks, measured.launch.threads, measured.launch.kernel.c_str(),
                products.c_str(), ranks_.share(), card_.name);
  }

  Ranks ranks_;
  Harness harness_;
  const size_t max_size_;
  cudaDeviceProp card_;
  std::map<std::string, std::unique_ptr<Setting>> settings_;
  std::unique_ptr<Contender> contender_;
  std::string contender_name_;
};

}  // namespace

int main(int argc, char** argv) {
  Options options;
  int skipped = 0;
  std::vector<std::string> words;
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "--smoke") {
      options.smoke = true;
    } else if (word == "--profile") {
      options.profile = true;
    } else if (word.rfind("--skip=", 0) == 0) {
      skipped = std::atoi(word.c_str() + sizeof "--skip");
    } else {
      words.push_back(word);
    }
  }
  if (words.size() < 3) die(kUsage);
  const int ranks = look_up<int>({{"2", 2}, {"4", 4}, {"8", 8}}, words[0]);
  std::vector<size_t> sizes;
  for (const std::string& size : split(words[1], ',')) sizes.push_back(std::atoll(size.c_str()));
  auto is_whole = [](size_t size) { return size > 0 && size % (2 * kHidden) == 0; };
  if (sizes.empty() || !std::all_of(sizes.begin(), sizes.end(), is_whole)) die(kUsage);
  const std::vector<Job> jobs(words.begin() + 2, words.end());
  const bool partitioned = std::any_of(jobs.begin(), jobs.end(), [](const Job& job) {
    return job.setting != "plain" && job.setting != "chained";
  });

  // Ranks that shared a hardware queue would deadlock.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  // All of cuBLAS and NCCL would take seconds to load. No lazy load waits behind a spinning kernel
  // here, since a kernel is loaded when its graph is made, and the GPU is then idle.
  setenv("CUDA_MODULE_LOADING", "LAZY", 1);
  std::signal(SIGALRM, [](int) { std::_Exit(3); });
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  alarm(Deadline::kSetUp);
  Runner runner(ranks, partitioned, options, *std::max_element(sizes.begin(), sizes.end()));
  for (const Job& job : jobs) {
    for (size_t size : sizes) {
      if (--skipped < 0) runner.run(job, size);
    }
  }
  std::puts("# done");
  // The libraries' communicators are never destroyed, and their threads must not hold up the exit.
  alarm(Deadline::kWait);
}
