// Between them these use every primitive. A mutant of them builds in seconds.
#include "algorithms/direct.h"
#include "algorithms/staged.h"
#include "algorithms/twoshot.h"
#include "protocol/frame.h"

using namespace trtar;

extern "C" __global__ void trtar_twoshot_float32_2(const __grid_constant__ trtar_call_args args) {
  run_call<DirectTwoShot<Float32, TwoShot<Float32>>, 2>(args);
}

extern "C" __global__ void trtar_staged_float32_2(const __grid_constant__ trtar_call_args args) {
  run_call<DirectTwoShot<Float32, Staged<Float32>>, 2>(args);
}
