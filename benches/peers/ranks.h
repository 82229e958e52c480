// The ranks' streams, and a graph on each.
#pragma once

#include <functional>

#include "support.h"

class Ranks {
 public:
  // With `partitioned`, each rank has a green context, and so multiprocessors of its own.
  Ranks(int count, bool partitioned);

  const std::vector<cudaStream_t>& streams() const { return streams_; }
  int share() const { return share_; }

  // Replaces the graphs by what `enqueue` puts on the streams.
  void capture(const std::function<void()>& enqueue);
  // Replays the graphs once, and waits.
  void run();
  // Replays them once and then `replays` times. Gives the slowest rank's microseconds for one of
  // the latter.
  double time(int replays);

  // Of the last kernel in rank 0's graph, as a record of what a library chose.
  struct Launch {
    std::string kernel;
    unsigned blocks = 0, threads = 0;
  };
  const Launch& last_launch() const { return last_launch_; }

 private:
  void replay();
  void wait();

  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> starts_, stops_;
  std::vector<cudaGraphExec_t> graphs_;
  int share_;
  Launch last_launch_;
};
