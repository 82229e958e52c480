// The GPU's link to the host.
#pragma once

// In bytes a microsecond: reading alone, and in each direction while both are busy.
struct LinkRates {
  double read, duplex;
};

// Each is the best that kernels or the copy engines reach on pinned memory.
LinkRates measure_link();
