// Checks and times one contender, at one size and in one setting.
#pragma once

#include <map>
#include <tuple>

#include "ranks.h"
#include "settings.h"

struct Options {
  // Few calls and one sample, to see that everything runs. The times mean little.
  bool smoke = false;
  // Marks one more replay as the range for `ncu --replay-mode app-range`.
  bool profile = false;
};

struct Measurement {
  // Microseconds of a call with its producer, and of the producer alone.
  double pair, producer;
  uint64_t wrong;
  Ranks::Launch launch;
};

class Harness {
 public:
  Harness(Ranks& ranks, const Options& options) : ranks_(ranks), options_(options) {}

  // `tactics` is what resizing the contender gave.
  Measurement measure(Contender& contender, Setting& setting, int tactics);
  void begin_contender() { layers_finalists_.clear(); }

 private:
  // The calls in a graph, the timed replays in a sample, and the samples.
  struct Effort {
    int calls, replays, samples;
  };

  Effort effort_for(const Contender& contender, const Setting& setting) const;
  std::vector<int> finalists(Contender& contender, Setting& setting, int tactics);
  uint64_t check_short_chains(Contender& contender, Setting& setting);
  double producer_time(const Contender& contender, Setting& setting);
  void capture(Contender& contender, Setting& setting, int calls);
  double median_time(const Effort& effort);

  Ranks& ranks_;
  const Options options_;
  uint64_t seed_ = 0;
  // By setting, bytes, and whether in place, which halves what the producer keeps in L2.
  std::map<std::tuple<const Setting*, size_t, bool>, double> producer_times_;
  // By bytes.
  std::map<size_t, std::vector<int>> layers_finalists_;
};
