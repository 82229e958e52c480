"""Refuses a collective under one of PyTorch's tracers.

A tracer records only PyTorch's own operators. It would let the call run once and leave it out of
the graph, whose every run would then give this rank's term in place of the sum.
"""

import sys

from .._errors import InvalidArgumentError


def refuse_if_tracing() -> None:
    if tracer := running_tracer():
        raise untraceable(tracer)


def running_tracer() -> str | None:
    # The collective may have been given addresses or NumPy views, so this asks the tracers and not
    # the arrays. Their state is thread-local. A tracer that is not imported is not running.
    if (core := sys.modules.get("torch._C")) is None:
        return None
    if core._is_tracing():
        return "torch.jit.trace or torch.onnx.export"
    # `get_proxy_mode` is slow, and what it finds is a mode before or in the dispatcher.
    if core._len_torch_dispatch_stack() or core._dispatch_tls_is_dispatch_key_included(
        core.DispatchKey.PreDispatch
    ):
        fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if (mode := getattr(fx, "get_proxy_mode", None)) and mode() is not None:
            return "torch.export or make_fx"
    return None


def untraceable(tracer: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{tracer} would leave this collective out of its graph. Import trt_allreduce.torch, and "
        "call torch.ops.trt_allreduce. For TensorRT, you can also add a layer with "
        "trt_allreduce.tensorrt, or a node with trt_allreduce.onnx.make_node. To replay calls in "
        "PyTorch, capture them with torch.cuda.graph"
    )
