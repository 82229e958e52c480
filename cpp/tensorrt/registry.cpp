// Reaches the registry and the logger of whichever TensorRT the process holds, without linking it.
//
// TensorRT 11 reordered the virtual methods of both, and 8.6.1 those of the registry. One build of
// this library must work before and after each change. So these few calls go by vtable index,
// chosen for the version found at run time.
#include <NvInferVersion.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "abi/tensorrt.h"

namespace {

struct Slots {
  int major;
  int register_creator, get_creator, deregister_creator;  // of IPluginRegistry
  int log;                                                // of ILogger
  int find_logger;                                        // of ILoggerFinder
};

#if NV_TENSORRT_MAJOR >= 10
constexpr Slots kServed[] = {{11, 8, 10, 11, 4, 4}, {10, 12, 14, 15, 0, 0}};
#else
constexpr Slots kServed[] = {{8, 0, 2, 7, 0, 0}};
#endif
constexpr Slots kOf860{8, 0, 2, 11, 0, 0};

template <typename Result, typename... Args>
Result call_slot(void* object, int slot, Args... args) {
  using Method = Result (*)(void*, Args...);
  return (*static_cast<Method**>(object))[slot](object, args...);
}

struct Runtime {
  const Slots* slots;
  void* (*get_registry)();
  void* (*get_logger)();
};

template <typename Function>
Function* symbol(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

void add_if_served(void* library, std::vector<Runtime>& found) {
  auto* version = symbol<int32_t()>(library, "getInferLibVersion");
  auto* get_registry = symbol<void*()>(library, "getPluginRegistry");
  if (!version || !get_registry) return;
  if (std::any_of(found.begin(), found.end(),
                  [&](const Runtime& known) { return known.get_registry == get_registry; })) {
    return;
  }
  // 8.6.1 is 8601, and 10.16.1 is 101601.
  int major = version() / (version() < 100000 ? 1000 : 10000);
  for (const Slots& slots : kServed) {
    if (slots.major != major) continue;
    found.push_back({version() == 8600 ? &kOf860 : &slots, get_registry,
                     symbol<void*()>(library, "getLogger")});
  }
}

// The full and the lean runtime have a registry each. The libraries are never closed, since that
// would drop our registrations.
std::vector<Runtime> runtimes(bool load) {
  std::vector<Runtime> found;
  add_if_served(RTLD_DEFAULT, found);
  for (int mode : {RTLD_NOLOAD, 0}) {
    for (const char* stem : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
      for (const Slots& slots : kServed) {
        if (mode != RTLD_NOLOAD && !(load && found.empty())) return found;
        std::string name = stem + std::to_string(slots.major);
        if (void* library = dlopen(name.c_str(), RTLD_LAZY | mode)) add_if_served(library, found);
      }
    }
  }
  return found;
}

// dlopen searches the file system, so logging looks for TensorRT only until it has found one. The
// cache takes no lock, because a forked child could inherit it locked.
std::vector<Runtime> logging_runtimes() {
  static std::atomic<const std::vector<Runtime>*> known;
  if (known) return *known;
  std::vector<Runtime> found = runtimes(false);
  if (!found.empty()) known = new std::vector(found);
  return found;
}

std::atomic<void*> logger_finder;

// True the first time that it is asked about this pair. The creator cannot be registered then, and
// callers skip the look-up, for which TensorRT 8.6 would log an error.
bool is_first_meeting(void* registry, trtar_creator* creator) {
  static std::mutex guard;
  static auto& met = *new std::set<std::pair<void*, void*>>;
  std::lock_guard lock(guard);
  return met.emplace(registry, creator).second;
}

}  // namespace

int32_t trtar_trt_header_major() { return NV_TENSORRT_MAJOR; }

int32_t trtar_trt_register(trtar_creator* creator, const trtar_plugin_class* of, bool load) try {
  int32_t registries = 0;
  for (const Runtime& runtime : runtimes(load)) {
    void* registry = runtime.get_registry();
    auto registered = [&] {
      return call_slot<void*>(registry, runtime.slots->get_creator, of->name, of->version,
                              of->space);
    };
    // Registering fails if another thread got there first, so success is judged by a look-up.
    if (is_first_meeting(registry, creator) || !registered())
      call_slot<bool>(registry, runtime.slots->register_creator, creator, of->space);
    registries += registered() == creator;
  }
  return registries;
} catch (const std::bad_alloc&) {
  return 0;
}

void trtar_trt_deregister(trtar_creator* creator) try {
  for (const Runtime& runtime : runtimes(false)) {
    if (!is_first_meeting(runtime.get_registry(), creator))
      call_slot<bool>(runtime.get_registry(), runtime.slots->deregister_creator, creator);
  }
} catch (const std::bad_alloc&) {
}

void trtar_trt_set_logger_finder(void* finder) { logger_finder = finder; }

bool trtar_trt_log(int32_t severity, const char* message, bool in_plugin_method) try {
  for (const Runtime& runtime : logging_runtimes()) {
    void* finder = in_plugin_method ? logger_finder.load() : nullptr;
    void* logger = finder ? call_slot<void*>(finder, runtime.slots->find_logger) : nullptr;
    if (!logger && runtime.get_logger) logger = runtime.get_logger();
    if (!logger) continue;
    call_slot<void>(logger, runtime.slots->log, severity, message);
    return true;
  }
  return false;
} catch (...) {
  return false;
}
