"""The host time of an eager call from PyTorch, through each of our interfaces, and its target.

It runs one rank on one GPU. That favours NCCL, which then has no peer to prepare for, and for a sum
in place launches no kernel.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import trt_allreduce as ta
import trt_allreduce.torch

# Few enough that the launch queue never fills, which would time the GPU.
CALLS_A_BATCH = 200
BATCHES = 50
IN_PLACE, NCCL = "x.mul_(1)", "dist.all_reduce, NCCL"
# The call that another is compared with, and the largest ratio of their times.
PLAIN, FUSED, BACKEND = (IN_PLACE, 3.0), (IN_PLACE, 4.0), (NCCL, 0.8)
Contender = tuple[Callable[[], Any], tuple[str, float] | None]


def contenders(comm: ta.Communicator) -> dict[str, Contender]:
    x, y = torch.zeros(2, 1, 4096, dtype=torch.float16, device="cuda")
    row, weight, residual = x.new_ones(4096), x.new_ones(256, 4096), x.new_ones(1, 256)
    gate, nccl, ops = weight.clone(), dist.new_group(backend="nccl"), torch.ops.trt_allreduce
    calls: dict[str, Contender] = {
        IN_PLACE: (lambda: x.mul_(1), None),
        NCCL: (lambda: dist.all_reduce(x, group=nccl), None),
        "dist.all_reduce, ours": (lambda: dist.all_reduce(x), BACKEND),
        "asynchronous, ours": (lambda: dist.all_reduce(x, async_op=True).wait(), None),
        "asynchronous, NCCL": (lambda: dist.all_reduce(x, group=nccl, async_op=True).wait(), None),
        "comm.all_reduce": (lambda: comm.all_reduce(x, out=y), PLAIN),
        "comm.all_gather": (lambda: comm.all_gather(x, y), PLAIN),
        "comm.reduce_scatter": (lambda: comm.reduce_scatter(x, y), PLAIN),
        "comm.all_to_all": (lambda: comm.all_to_all(x, y), PLAIN),
        "ops.all_reduce": (lambda: ops.all_reduce(x), PLAIN),
        "ops.all_gather": (lambda: ops.all_gather(x, 1), PLAIN),
        "ops.reduce_scatter": (lambda: ops.reduce_scatter(x, 1), PLAIN),
        "ops.all_to_all": (lambda: ops.all_to_all(x), PLAIN),
    }

    def fused(of: Any) -> dict[str, Callable[[], Any]]:
        return {
            "all_reduce_rms_norm": lambda: of.all_reduce_rms_norm(x, y, row),
            "all_reduce_layer_norm": lambda: of.all_reduce_layer_norm(x, y, row, row),
            "matmul_all_reduce": lambda: of.matmul_all_reduce(x, weight, residual=residual),
            "norm_matmul": lambda: of.norm_matmul(x, row, weight, gate=gate, activation="silu"),
        }

    for prefix, of in ("comm", comm), ("ops", ops):
        calls |= {f"{prefix}.{name}": (call, FUSED) for name, call in fused(of).items()}
    return calls


def microseconds_a_call(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_A_BATCH):
        call()
    return (time.perf_counter() - start) / CALLS_A_BATCH * 1e6


def main() -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("trt_allreduce", store=dist.HashStore(), rank=0, world_size=1)
    with ta.Communicator(1, ta.unique_id(), 0) as comm:
        comm.bind()
        calls = contenders(comm)
        # They take turns, so that a busy spell costs all. The first batch warms up.
        batches = [
            {name: microseconds_a_call(call) for name, (call, _) in calls.items()}
            for _ in range(1 + BATCHES)
        ][1:]
        comm.synchronize()
    dist.destroy_process_group()
    median = {name: statistics.median(it[name] for it in batches) for name in calls}
    print(
        f"Host time of a call on 8 KiB, torch {torch.__version__}, {torch.cuda.get_device_name()}"
    )
    print("\n| Call | Median, us | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for name, (_, target) in calls.items():
        verdict = " | | |"
        if target:
            against, most = target
            ratio = median[name] / median[against]
            verdict = f"{against} | {ratio:.2f} | {most:g} | {'yes' if ratio <= most else 'NO'}"
        print(f"| {name} | {median[name]:.1f} | {verdict} |")


if __name__ == "__main__":
    main()
