"""A collective under one of PyTorch's tracers is refused, since it would vanish from the graph."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import host_group, python_with_torch, run, swap_plan

import trt_allreduce as ta

REMEDY = "would leave this collective out of its graph.*trt_allreduce.onnx.make_node"
INCLUDES_KEY = "_dispatch_tls_is_dispatch_key_included"
PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"

COLLECTIVES = {
    "all_reduce": lambda comm, x: comm.all_reduce(x),
    "all_reduce_rms_norm": lambda comm, x: comm.all_reduce_rms_norm(x, x, x),
    "all_gather": lambda comm, x: comm.all_gather(x, x),
    "reduce_scatter": lambda comm, x: comm.reduce_scatter(x, x),
    "all_to_all": lambda comm, x: comm.all_to_all(x),
    "matmul_all_reduce": lambda comm, x: comm.matmul_all_reduce(x, x),
    "norm_matmul": lambda comm, x: comm.norm_matmul(x, x, x),
    "run_plan": lambda comm, x: comm.run_plan(ta.Plan(swap_plan()), x),
}
each_collective = pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)


@pytest.fixture(scope="module")
def alone():
    with host_group(1)[0] as comm:
        yield comm


@pytest.fixture(params=["_is_tracing", "_len_torch_dispatch_stack", INCLUDES_KEY])
def tracer(request, monkeypatch):
    """Stands in for the functions by which PyTorch tells whether it is tracing."""
    state = SimpleNamespace(active=True)
    idle = dict.fromkeys(["_is_tracing", "_len_torch_dispatch_stack", INCLUDES_KEY], lambda *_: 0)
    core = SimpleNamespace(**idle | {request.param: lambda *_: state.active})
    core.DispatchKey = SimpleNamespace(PreDispatch=None)
    monkeypatch.setitem(sys.modules, "torch._C", core)
    monkeypatch.setitem(sys.modules, PROXY_TENSOR, SimpleNamespace(get_proxy_mode=object))
    return state


@each_collective
def test_every_collective_is_refused_while_a_tracer_runs(alone, tracer, collective):
    with pytest.raises(ta.InvalidArgumentError, match=REMEDY):
        collective(alone, np.ones(8, np.float32))


def test_a_call_by_address_is_refused_until_the_tracer_ends(alone, tracer):
    x, out = np.ones(1, np.float32), np.zeros(1, np.float32)
    call = dict(x=x.ctypes.data, out=out.ctypes.data, count=1, dtype="float32")
    with pytest.raises(ta.InvalidArgumentError, match=REMEDY):
        alone.all_reduce(**call)
    tracer.active = False
    alone.all_reduce(**call)
    assert out == 1


@each_collective
def test_a_symbolic_tensor_is_refused(alone, monkeypatch, collective):
    class Proxy:
        pass

    monkeypatch.setitem(sys.modules, "torch.fx", SimpleNamespace(Proxy=Proxy))
    with pytest.raises(ta.InvalidArgumentError, match=REMEDY):
        collective(alone, Proxy())


REAL_TRACERS = """
import io, warnings, torch, trt_allreduce as ta
from torch.fx.experimental.proxy_tensor import make_fx
comm = ta.Communicator(1, ta.unique_id(), 0, "host")
class Layer(torch.nn.Module):
    def forward(self, x):
        return comm.all_reduce(x * 2, torch.zeros_like(x)) + 1
layer, x = Layer(), torch.ones(8)
for trace in [
    lambda: torch.jit.trace(layer, x),
    lambda: torch.onnx.export(layer, (x,), io.BytesIO(), dynamo=False),
    lambda: torch.fx.symbolic_trace(layer),
    lambda: make_fx(layer)(x),
    lambda: make_fx(layer, pre_dispatch=True)(x),
    lambda: torch.export.export(layer, (x,), strict=False),
]:
    try:
        trace()
    except ta.InvalidArgumentError as error:
        print(str(error).partition(" would leave")[0])
warnings.filterwarnings("error", "Dynamo")  # It warns of a cached function that it traces.
compiled = torch.compile(layer, backend="aot_eager")
print(layer(x)[0].item(), compiled(x)[0].item(), compiled(2 * x)[0].item())
"""


def test_pytorchs_own_tracers_are_refused_and_torch_compile_still_calls(tmp_path):
    python, variables = python_with_torch(tmp_path)
    assert run(python, "-c", REAL_TRACERS, **variables).splitlines() == [
        *["torch.jit.trace or torch.onnx.export"] * 2,
        "torch.fx.symbolic_trace",
        *["torch.export or make_fx"] * 3,
        "3.0 3.0 5.0",
    ]
