"""What the checks of torch_rank.py share: its arguments, their list, and some assertions."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close

DEVICE, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
ops = torch.ops.trt_allreduce
CHECKS = []


def listed(check):
    CHECKS.append(check)


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def near(found, wanted):
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def refused(cause):
    """PyTorch wraps some errors in its own."""
    try:
        yield
    except RuntimeError as error:
        assert cause in str(error)
    else:
        raise AssertionError(f"no error says {cause!r}")


def on_gpu_in_a_graph(run, x):
    """What a replay gives after `x` has doubled."""
    graph = torch.cuda.CUDAGraph()
    dist.barrier()
    with torch.cuda.graph(graph):
        y = run(x)
    x += x
    dist.barrier()
    graph.replay()
    return y
