"""python examples/ray_bandwidth.py [--ranks N] [--device host] [--min-mib 512] [--max-mib 8192]

The driver makes the id. Each actor builds a communicator from it, and reduces CuPy arrays by
pointer. The table is nccl-tests', for float32, and a time is that of the slowest rank.
"""

import argparse
import importlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import ray

import trt_allreduce as ta

# The values repeat with a prime period, so that a misplaced block shows.
PERIOD = 4093
# Arrays are filled and checked this many elements at a time, to keep temporaries small.
SLICE = PERIOD << 13

COLUMNS = f"  {'time':>9}  {'algbw':>7}  {'busbw':>7}  {'#wrong':>6}"
UNITS = f"  {'(us)':>9}  {'(GB/s)':>7}  {'(GB/s)':>7}  {'':>6}"
HEADING = f"""\
#{"":51}{"out-of-place":^37}{"in-place":^37}
#       size         count      type   redop    root{COLUMNS * 2}
#        (B)    (elements)                          {UNITS * 2}"""


class Rank:
    def __init__(self, world_size: int, uid: bytes, rank: int, device: str, timeout: float) -> None:
        self.xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
        self.comm = ta.Communicator(world_size, uid, rank, device, timeout)

    def reserve(self, count: int) -> None:
        self.buffers = self.xp.empty((2, count), "float32")

    def fill(self, count: int, in_place: bool) -> None:
        self.x, self.out = self.buffers[0, :count], self.buffers[0 if in_place else 1, :count]
        self.out.fill(0)
        for part, ramp in self.slices(self.x):
            part[:] = ramp * (self.comm.rank + 1)
        self.comm.synchronize()

    def count_wrong(self) -> int:
        factor = sum(range(self.comm.world_size + 1))
        # CuPy sums int64 much faster than bool.
        parts = self.slices(self.out)
        return int(sum((part != ramp * factor).astype("int64").sum() for part, ramp in parts))

    def seconds_per_call(self, iterations: int) -> float:
        self.reduce(1)  # acts as a barrier
        start = time.perf_counter()
        self.reduce(iterations)
        return (time.perf_counter() - start) / iterations

    def slices(self, array: Any) -> Iterator[tuple[Any, Any]]:
        ramp = (self.xp.arange(min(SLICE, array.size)) % PERIOD + 1).astype("float32")
        for start in range(0, array.size, SLICE):
            part = array[start : start + SLICE]
            yield part, ramp[: part.size]

    def reduce(self, times: int) -> None:
        x, out = self.x, self.out
        on_host = self.comm.device == "host"
        source, target = (array.ctypes.data if on_host else array.data.ptr for array in (x, out))
        for _ in range(times):
            self.comm.all_reduce(source, target, count=x.size, dtype="float32")
        self.comm.synchronize()

    def close(self) -> None:
        self.comm.close()


def print_table(ranks: list[Any], sizes: list[int], iterations: int) -> bool:
    """Whether every sum was right."""
    ray.get([rank.reserve.remote(sizes[-1] // 4) for rank in ranks])
    print(HEADING)
    all_wrong, bus_bandwidths = 0, []
    for size in sizes:
        count = size // 4
        row = f"{size:>12}  {count:>12}  {'float':>8}  {'sum':>6}  {-1:>6}"
        for in_place in (False, True):
            # All ranks finish each step before the next. On a shared GPU, a kernel that spins for a
            # peer can block that peer's other kernels.
            ray.get([rank.fill.remote(count, in_place) for rank in ranks])
            ray.get([rank.reduce.remote(1) for rank in ranks])
            wrong = sum(ray.get([rank.count_wrong.remote() for rank in ranks]))
            seconds = max(ray.get([rank.seconds_per_call.remote(iterations) for rank in ranks]))
            algbw = size / seconds / 1e9
            busbw = algbw * 2 * (len(ranks) - 1) / len(ranks)
            row += f"  {seconds * 1e6:>9.1f}  {algbw:>7.2f}  {busbw:>7.2f}  {wrong:>6}"
            all_wrong += wrong
            bus_bandwidths.append(busbw)
        print(row, flush=True)
    print(f"# Out of bounds values : {all_wrong} {'FAILED' if all_wrong else 'OK'}")
    print(f"# Avg bus bandwidth    : {sum(bus_bandwidths) / len(bus_bandwidths):.4f}")
    return all_wrong == 0


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cuda", "host"], default="cuda")
    parser.add_argument("--min-mib", type=int, default=512)
    parser.add_argument("--max-mib", type=int, default=8192)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=60, help="seconds of any one wait")
    args = parser.parse_args()
    if min(args.ranks, args.iterations) < 1 or not 0 < args.min_mib <= args.max_mib:
        parser.error("all numbers must be positive, and --min-mib at most --max-mib")
    sizes = [args.min_mib << 20 << n for n in range((args.max_mib // args.min_mib).bit_length())]

    ray.init(include_dashboard=False)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if args.device == "cuda" and not gpus:
        parser.error("Ray found no GPU: try --device host --min-mib 1 --max-mib 4")
    # Where there are fewer GPUs than ranks, each takes a fraction of one.
    share = 1 / -(-args.ranks // gpus) if args.device == "cuda" else 0
    actor = ray.remote(Rank).options(num_cpus=0, num_gpus=share)
    uid = ta.unique_id()
    ranks: list[Any] = [
        actor.remote(args.ranks, uid, rank, args.device, args.timeout) for rank in range(args.ranks)
    ]
    try:
        return 0 if print_table(ranks, sizes, args.iterations) else 1
    finally:
        # Ray kills its actors at exit, and none should have a kernel running then.
        ray.wait([rank.close.remote() for rank in ranks], num_returns=len(ranks))


if __name__ == "__main__":
    sys.exit(main())
