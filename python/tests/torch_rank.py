"""torch_rank.py DEVICE FOLDER RANK 2: one of the two ranks of test_torch.py."""

import importlib
import json
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch_rank_models import Mlp, export
from torch_rank_support import CHECKS, DEVICE, FOLDER, RANK

import trt_allreduce as ta
import trt_allreduce.torch

for part in "operators", "tracers", "backend":
    importlib.import_module(f"torch_rank_{part}")

if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
os.environ.update(
    RANK=str(RANK),
    WORLD_SIZE="2",
    LOCAL_RANK=str(torch.cuda.current_device() if DEVICE == "cuda" else RANK),
)
dist.init_process_group("trt_allreduce", f"file://{FOLDER}/store", timedelta(seconds=120), 2, RANK)
outcomes = {}
with ta.torch.communicator_of(device=DEVICE, timeout=120) as comm, torch.no_grad():
    comm.bind()
    for check in CHECKS:
        try:
            check(comm)
            outcomes[check.__name__] = "passed"
        except Exception:
            outcomes[check.__name__] = traceback.format_exc()
dist.destroy_process_group()
# A second job, which exports the same model.
dist.init_process_group("gloo", f"file://{FOLDER}/later", timedelta(seconds=120), 2, RANK)
with ta.torch.communicator_of(device=DEVICE, timeout=120) as comm, torch.no_grad():
    comm.bind()
    export(Mlp(RANK), FOLDER / f"later{RANK}.onnx", "torchscript")
dist.destroy_process_group()
(FOLDER / f"outcomes{RANK}.json").write_text(json.dumps(outcomes))
