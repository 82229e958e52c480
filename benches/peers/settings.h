// What comes before each call: a plain kernel, a matrix product, or only the call before it.
#pragma once

#include <cstdint>
#include <functional>

#include "contender.h"

class Setting {
 public:
  virtual ~Setting() = default;

  // Draws fresh inputs for the contender's present size, and poisons the outputs.
  virtual void new_inputs(const Contender& contender, uint64_t seed) = 0;
  // Enqueues a graph's call of that number on every rank, behind its producer.
  virtual void enqueue(Contender& contender, int call) = 0;
  virtual bool has_producer() const { return true; }
  virtual void enqueue_producer_alone(const Contender& contender) {}
  // The wrong elements, once a graph of `calls` has run `replays` times on the inputs of `seed`.
  virtual uint64_t wrong(const Contender& contender, uint64_t seed, int calls, int replays) = 0;

  // A layer takes ten times as long as a collective, and is timed whole.
  virtual bool is_layer() const { return false; }
  // Chooses the fastest of its kernels, where it has several. `time` runs a graph of its calls.
  virtual void tune(const Contender& contender, const std::function<double()>& time) {}
  // What it has chosen.
  virtual std::string kernels() const { return ""; }
};

// layers.cu has the names of these.
std::unique_ptr<Setting> make_layer(const std::string& name);
inline bool is_skinny(const std::string& name) { return name.find("-skinny") != name.npos; }

// The names are plain, product and chained, and those of layers.
std::unique_ptr<Setting> make_setting(const std::string& name);
