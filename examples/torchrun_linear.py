"""torchrun --nproc-per-node 2 examples/torchrun_linear.py [--device host]

A row-parallel linear layer in bfloat16, run eagerly and then, on a GPU, from a CUDA graph.
"""

import argparse
import os
import sys

import torch

import trt_allreduce as ta

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--device", choices=["cuda", "host"], default="cuda")
on_gpu = parser.parse_args().device == "cuda"

if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
device = "cuda" if on_gpu else "cpu"

# The seed gives every rank the same values. A sum of 256 terms from -1 to 1 is exact in bfloat16.
torch.manual_seed(0)
x = torch.randint(-1, 2, (16, 256)).to(device, torch.bfloat16)
weight = torch.randint(-1, 2, (256, 1024)).to(device, torch.bfloat16)

with ta.Communicator.from_env(device) as comm:
    own = slice(comm.rank, None, comm.world_size)

    def layer() -> torch.Tensor:
        return comm.all_reduce(x[:, own] @ weight[own])

    wrong = int((layer() != x @ weight).sum())
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer()
        x.neg_()
        graph.replay()
        wrong += int((y != x @ weight).sum())
    comm.synchronize()
    print(f"rank {comm.rank} of {comm.world_size} on {comm.device}: {wrong} wrong\n", end="")
sys.exit(wrong != 0)
