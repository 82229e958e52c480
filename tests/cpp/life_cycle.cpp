// life_cycle host|cuda CASE [FILE...]: takes the library's IPluginV3 through its life as TensorRT
// would.
#include <malloc.h>

#include <cmath>
#include <fstream>
#include <iterator>
#include <regex>

#include "product_plugins.h"
#include "stand_in.h"

void bound() {
  const int eight = 8;
  const Plugin for_eight = built({{"world_size", &eight, PluginFieldType::kINT32, 1}});
  CHECK(!enqueue(attach(for_eight), io[0][0], 2));
  if (device == 0) driver("cuCtxSynchronize");
  {
    Pair pair;
    const auto layers = pair.attach_all(built());
    for (int tokens : {4, 0, 0, 1, 128}) pair.check(layers, tokens);
    CHECK(!enqueue(attach(built()), io[0][0], 2));
  }

  // Each Pair destroys its handles at once. The layers must keep the communicators alive, and the
  // last layer to be destroyed must wait for the calls in flight.
  for (int cycle = 0; cycle < 200; ++cycle) {
    auto layers = Pair().attach_all(built());
    fill(0);
    for (int rank : {0, 1}) CHECK(enqueue(layers[rank], io[rank][0], 3));
    for (int rank : {cycle % 2, 1 - cycle % 2}) layers[rank].reset();
    for (int rank : {0, 1}) check_sum(rank, 0, 3);
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; device != 0 && std::getline(maps, line);)
    CHECK(line.find("/memfd:trt-allreduce") == line.npos);

  trtar_comm* comm;
  CHECK(trtar_comm_create_all(&comm, &device, 1, nullptr) == TRTAR_OK);
  CHECK(trtar_comm_bind(comm, "tp") == TRTAR_OK);
  CHECK(!enqueue(attach(for_eight), io[0][0], 1));
  CHECK(trtar_comm_status(comm) == TRTAR_ABORTED);
  trtar_comm_destroy(comm);
}

// Each rank holds its own weights, so rank 0's engine would give rank 1 a wrong term.
void ranked() {
  const auto of_rank = [](int rank) { return built({integer("rank", rank)}); };
  Pair pair;
  auto first = pair.attach_all(of_rank(0)), second = pair.attach_all(of_rank(1));
  std::swap(first[1], second[1]);
  pair.check(first, 3);
  CHECK(enqueue(first[0], io[0][0], 3) && !enqueue(second[1], io[1][0], 3));
  CHECK(trtar_comm_synchronize(pair.comms[0], io[0][0].stream) == TRTAR_ABORTED);
}

// `other` is the id of rank 1's split, or empty for an engine that has none. That rank's
// tensor has the size of rank 0's, but another shape.
void splits(const std::string& other) {
  const auto of_split = [](const std::string& id) {
    return built({{"split", id.data(), PluginFieldType::kCHAR, int32_t(id.size())}});
  };
  Pair pair;
  auto layers = pair.attach_all(of_split("first"));
  pair.check(layers, 3);
  layers[1] = std::move(pair.attach_all(of_split(other))[1]);
  const PluginTensorDesc transposed{{2, {kHidden, 3}}, DataType::kFLOAT, TensorFormat::kLINEAR, 1};
  void* tensor = io[1][0].tensor;
  CHECK(enqueue(layers[0], io[0][0], 3));
  CHECK(!runtime(layers[1]).enqueue(&transposed, &transposed, &tensor, &tensor, nullptr,
                                    io[1][0].stream));
  for (int rank : {0, 1}) {
    CHECK(trtar_comm_synchronize(pair.comms[rank], io[rank][0].stream) == TRTAR_MISMATCH);
    puts(trtar_last_error());
  }
}

// As Triton's multi-device mode does: one thread makes each GPU current in turn and creates its
// context, and then a thread for each enqueues. TRTAR_GPUS lists the fake driver's GPUs as 1,0.
void listed() {
  driver_file = "libcuda.so";
  auto attach_on = [](int gpu, int rank) {
    void* context;
    driver("cuDevicePrimaryCtxRetain", &context, gpu);
    driver("cuCtxPushCurrent_v2", context);
    return attach(built({integer("rank", rank), integer("world_size", 2)}));
  };
  for (int load = 0; load < 2; ++load) {
    Plugin layers[2];
    for (int gpu : {0, 1}) layers[1 - gpu] = attach_on(gpu, 1 - gpu);
    fill(0);
    std::thread other([&] { CHECK(enqueue(layers[1], io[1][0], 3)); });
    CHECK(enqueue(layers[0], io[0][0], 3));
    other.join();
    for (Plugin& layer : layers) layer.reset();
    for (int rank : {0, 1}) check_sum(rank, 0, 3);
  }
  CHECK(!enqueue(attach_on(2, 0), io[0][0], 3));
}

// One of a launcher's ranks, which sums a power of ten over each group in turn.
void in_groups(char** groups) {
  const int rank = std::atoi(std::getenv("OMPI_COMM_WORLD_RANK"));
  std::vector<Plugin> layers;
  for (int i = 0; i < 2; ++i) {
    const char* name = groups[i ? 2 + rank % 2 : rank / 2];
    layers.push_back(
        attach(built({{"group", name, PluginFieldType::kCHAR, int(std::strlen(name))}})));
    std::fill_n(io[0][i].tensor, kHidden, std::pow(10, rank));
  }
  for (int i = 0; i < 2; ++i) CHECK(enqueue(layers[i], io[0][i], 1));
  layers.clear();
  std::printf("rank %d: %g and %g\n", rank, io[0][0].tensor[0], io[0][1].tensor[0]);
}

// An engine straight from buildEngineWithConfig runs plugins that are still in their build phase.
// They fill the output with NaN, which needs a CUDA context, so enqueue succeeds only on a GPU.
void never_serialised() {
  const Plugin plugin = create({}, TensorRTPhase::kBUILD);
  for (int turn = 0; turn < 3; ++turn) CHECK(enqueue(attach(plugin), io[0][0], 1) == (device == 0));
}

void alone(bool sized) {
  const Plugin plugin = sized ? built({integer("world_size", 1)}) : built();
  const Plugin layers[] = {attach(plugin), attach(plugin)};
  for (const Plugin& layer : layers) puts(enqueue(layer, io[0][0], 1) ? "ran" : "refused");
}

void launched() {
  io[0][0].tensor[1] = 1;
  {
    Plugin first = attach(built()), second = attach(built());
    CHECK(enqueue(second, io[0][0], 1));
  }
  printf("sum %g\n", io[0][0].tensor[1]);
}

void save(const char* to) {
  const int64_t tag = 77;
  std::ofstream(to) << state_of(built({{"strategy", "ring", PluginFieldType::kCHAR, 4},
                                       {"group", "moe", PluginFieldType::kCHAR, 3},
                                       {"tag", &tag, PluginFieldType::kINT64, 1}}));
}

void reload(const char* from, const char* to) {
  std::ifstream file(from);
  const std::string state(std::istreambuf_iterator<char>(file), {});
  Pair pair;
  pair.check(pair.attach_all(load(state), "moe"), 5);
  std::ofstream(to) << state_of(load(state));

  for (size_t length = 0; length < state.size(); ++length) CHECK(!load(state.substr(0, length)));
  CHECK(
      !create({{"trtar_state", nullptr, PluginFieldType::kUNKNOWN, 15}}, TensorRTPhase::kRUNTIME));
  CHECK(!create({{"trtar_state", state.data(), PluginFieldType::kUNKNOWN, -1}},
                TensorRTPhase::kRUNTIME));
  CHECK(!create({{nullptr, state.data(), PluginFieldType::kCHAR, 1}}, TensorRTPhase::kRUNTIME));
  const float seven = 7;
  CHECK(!create({{"tag", &seven, PluginFieldType::kFLOAT32, 1}}, TensorRTPhase::kBUILD));
}

void copies() {
  Pair pair;
  Plugin original = built();
  auto first = pair.attach_all(original);
  Plugin clone(original->clone());
  original.reset();
  auto second = pair.attach_all(clone);
  clone.reset();
  const std::array<Plugin, 2> third{Plugin(first[0]->clone()), Plugin(first[1]->clone())};
  pair.check(first, 2);
  first = {};
  pair.check(second, 3);
  pair.check(third, 4);

  // Leaking one plugin a cycle would grow the heap by tens of kilobytes.
  CHECK(trtar_comm_bind(pair.comms[0], nullptr) == TRTAR_OK);
  size_t warm = 0;
  for (int cycle = 0; cycle < 2100; ++cycle) {
    if (cycle == 100) warm = mallinfo2().uordblks;
    attach(Plugin(attach(built())->clone()));
  }
  CHECK(mallinfo2().uordblks < warm + 2000 * 8);
}

// Each rank runs two execution contexts from two threads. In even turns the threads run one after
// the other, and must give the sum. In odd turns they race, and may give an error instead.
void contexts() {
  for (int turn = 0; turn < 20; ++turn) {
    const bool racing = turn % 2;
    Pair pair(racing ? 1 : 20);
    std::array<Plugin, 2> layers[2];
    for (int context : {0, 1}) {
      layers[context] = pair.attach_all(built({integer("tag", context)}));
      fill(context);
    }
    std::vector<std::thread> threads;
    const auto finish = [&](int context) {
      for (std::thread& thread : threads) thread.join();
      threads.clear();
      for (int rank : {0, 1}) trtar_comm_synchronize(pair.comms[rank], io[rank][context].stream);
    };
    for (int context : {0, 1}) {
      for (int rank : {0, 1}) {
        const int chosen = context ^ (rank && turn % 4 == 3);
        threads.emplace_back(
            [&, rank, chosen] { enqueue(layers[chosen][rank], io[rank][chosen], kMaxTokens); });
      }
      if (!racing) finish(context);
    }
    for (int context : {0, 1}) finish(context);
    for (int rank : {0, 1}) {
      if (trtar_comm_status(pair.comms[rank]) != TRTAR_OK) {
        const std::regex causes("two calls at once|disagree on the tag|stayed silent|aborted");
        CHECK(racing && std::regex_search(trtar_last_error(), causes));
        continue;
      }
      for (int context : {0, 1}) check_sum(rank, context, kMaxTokens);
    }
  }
}

int main(int, char** argv) {
  open_device(argv[1] == std::string("cuda"));
  const std::string name = argv[2];
  if (name == "bound") return bound(), 0;
  if (name == "launched") return launched(), 0;
  if (name == "listed") return listed(), 0;
  if (name == "groups") return in_groups(argv + 3), 0;
  if (name == "ranked") return ranked(), 0;
  if (name == "splits") return splits(argv[3] ? argv[3] : ""), 0;
  if (name == "never-serialised") return never_serialised(), 0;
  if (name == "alone") return alone(argv[3] == std::string("sized")), 0;
  if (name == "save") return save(argv[3]), 0;
  if (name == "reload") return reload(argv[3], argv[4]), 0;
  if (name == "copies") return copies(), 0;
  if (name == "contexts") return contexts(), 0;
  if (name == "others") return other_plugins(), 0;
  if (name == "products") return product_plugins(), 0;
  return 2;
}
