"""The host time of one all-reduce of a PyTorch tensor: ours beside torch.distributed's.

It runs one rank on one GPU. That favours NCCL, which then has no peer to prepare for.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import trt_allreduce as ta

# Few enough that the launch queue never fills, which would time the GPU.
CALLS_A_BATCH = 200
BATCHES = 50


def microseconds_a_call(all_reduce: Callable[[Any], object], x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_A_BATCH):
        all_reduce(x)
    return (time.perf_counter() - start) / CALLS_A_BATCH * 1e6


def main() -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.zeros(4096, dtype=torch.float16, device="cuda")
    with ta.Communicator(1, ta.unique_id(), 0) as comm:
        contenders: dict[str, Callable[[Any], object]] = {
            "trt_allreduce": comm.all_reduce,
            "torch.distributed": dist.all_reduce,
        }
        # They take turns, so that a busy spell costs both. The first batch warms up.
        batches = [
            {name: microseconds_a_call(call, x) for name, call in contenders.items()}
            for _ in range(1 + BATCHES)
        ][1:]
        comm.synchronize()
    dist.destroy_process_group()
    print(
        f"# host time of a call, 8 KiB, torch {torch.__version__}, {torch.cuda.get_device_name()}"
    )
    for name in contenders:
        times = [batch[name] for batch in batches]
        print(f"{name:18} median {statistics.median(times):6.2f} us, least {min(times):6.2f} us")


if __name__ == "__main__":
    main()
