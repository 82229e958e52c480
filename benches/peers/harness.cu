#include <algorithm>

#include "harness.h"

// Their header is in a wheel of its own.
extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();

Measurement Harness::measure(Contender& contender, Setting& setting, int tactics) {
  const Effort effort = effort_for(contender, setting);
  setting.new_inputs(contender, ++seed_);
  Measurement best{0, producer_time(contender, setting), 0, {}};
  for (int tactic : finalists(contender, setting, tactics)) {
    contender.choose(tactic);
    setting.tune(contender, [&] {
      capture(contender, setting, effort.calls);
      return median_time({effort.calls, 1, 1});
    });
    best.wrong += check_short_chains(contender, setting);
    capture(contender, setting, effort.calls);
    setting.new_inputs(contender, ++seed_);
    const double time = median_time(effort);
    const int replays = effort.samples * (1 + effort.replays);
    best.wrong += setting.wrong(contender, seed_, effort.calls, replays);
    if (best.pair == 0 || time < best.pair) best.pair = time, best.launch = ranks_.last_launch();
  }
  if (options_.profile) {
    CUDA(cudaProfilerStart());
    ranks_.run();
    CUDA(cudaProfilerStop());
  }
  contender.check_status();
  return best;
}

// A replay costs a few microseconds of its own. That is under 1% of 16 long calls, and about 1% of
// 100 short ones.
Harness::Effort Harness::effort_for(const Contender& contender, const Setting& setting) const {
  if (options_.smoke) return {10, 1, 1};
  if (setting.is_layer()) return {contender.tokens() <= 512 ? 48 : 8, 1, 3};
  const size_t all_bytes = contender.bytes() * contender.ranks();
  const int calls = std::clamp<size_t>((512 << 20) / all_bytes, 16, 100);
  return {calls, all_bytes <= 4 << 20 ? 3 : 1, 5};
}

// As an autotuner does: a short trial of every tactic, of which the best few get the full timing.
// A trial in each layer would take minutes, so all layers share one of the collective alone.
std::vector<int> Harness::finalists(Contender& contender, Setting& setting, int tactics) {
  if (tactics == 1 || options_.smoke) return {tactics - 1};
  std::vector<int>& of_layers = layers_finalists_[contender.bytes()];
  if (setting.is_layer() && !of_layers.empty()) return of_layers;
  const Effort full = effort_for(contender, setting), trial{full.calls / 5, full.replays, 1};
  std::vector<std::pair<double, int>> trials;
  for (int tactic = 0; tactic < tactics; ++tactic) {
    contender.choose(tactic);
    ranks_.capture([&] {
      for (int call = 0; call < trial.calls; ++call)
        setting.is_layer() ? contender.enqueue_all(1, 2) : setting.enqueue(contender, call);
    });
    trials.emplace_back(median_time(trial), tactic);
  }
  std::sort(trials.begin(), trials.end());
  const std::vector<int> best{trials[0].second, trials[1].second};
  return setting.is_layer() ? of_layers = best : best;
}

// The second run of a graph has other inputs, so what is left from the first cannot pass.
uint64_t Harness::check_short_chains(Contender& contender, Setting& setting) {
  uint64_t wrong = 0;
  const bool is_brief = options_.smoke || setting.is_layer();
  for (int calls : setting.is_layer() ? std::vector{1} : std::vector{1, 3}) {
    capture(contender, setting, calls);
    for (int repeat = 0; repeat < (is_brief ? 1 : 2); ++repeat) {
      setting.new_inputs(contender, ++seed_);
      ranks_.run();
      wrong += setting.wrong(contender, seed_, calls, 1);
    }
  }
  return wrong;
}

// It is measured once, so that every contender has the same time taken off. Its error is then in
// every figure of that size, so it gets more samples.
double Harness::producer_time(const Contender& contender, Setting& setting) {
  if (!setting.has_producer()) return 0;
  double& time = producer_times_[{&setting, contender.bytes(), contender.in_place()}];
  if (time > 0) return time;
  Effort effort = effort_for(contender, setting);
  effort.samples *= 3;
  ranks_.capture([&] {
    for (int call = 0; call < effort.calls; ++call) setting.enqueue_producer_alone(contender);
  });
  return time = median_time(effort);
}

void Harness::capture(Contender& contender, Setting& setting, int calls) {
  ranks_.capture([&] {
    for (int call = 0; call < calls; ++call) setting.enqueue(contender, call);
  });
}

double Harness::median_time(const Effort& effort) {
  std::vector<double> samples(effort.samples);
  for (double& sample : samples) sample = ranks_.time(effort.replays) / effort.calls;
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}
