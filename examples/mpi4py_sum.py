"""mpirun -n 2 python examples/mpi4py_sum.py [--device host]

Rank 0 makes the id, and MPI broadcasts it.
"""

import argparse
import importlib
import sys

from mpi4py import MPI

import trt_allreduce as ta

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--device", choices=["cuda", "host"], default="cuda")
device = parser.parse_args().device

world = MPI.COMM_WORLD
xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
if device == "cuda":
    xp.cuda.Device(world.rank % xp.cuda.runtime.getDeviceCount()).use()

uid = world.bcast(ta.unique_id() if world.rank == 0 else None)
with ta.Communicator(world.size, uid, world.rank, device) as comm:
    ramp = xp.arange(4096, dtype="float32")
    total = comm.all_reduce(ramp * (comm.rank + 1))
    comm.synchronize()

wrong = world.allreduce(int((total != ramp * sum(range(world.size + 1))).sum()))
if world.rank == 0:
    print(f"{world.size} ranks on {device}: {wrong} wrong")
sys.exit(wrong != 0)
