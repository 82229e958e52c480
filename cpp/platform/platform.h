// The one seam between a GPU and the host device. Both files define the same functions, and no
// other kernel source differs between the two.
//
// `*_system` accesses have system scope, for memory that a peer or the CPU also touches. `*_local`
// accesses are for words that only this rank's kernels touch. Only those include atomics, since
// PCIe does not carry atomics between GPUs.
#pragma once

#ifdef __CUDACC__
#include "platform/cuda.h"
#else
#include "platform/host.h"
#endif
