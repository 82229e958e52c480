"""Runs ONNX models with our nodes in ONNX's own evaluator, over the host device."""

import ml_dtypes
import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


def evaluator(model, comm):
    class AllReduce(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, tag, **_):
            return (comm.all_reduce(x.copy(), tag=int(tag)),)

    def norm(method, inputs, eps, tag, weight_offset=0, out_scale=None, **_):
        out = None if out_scale is None else np.empty(inputs[0].shape, ml_dtypes.float8_e4m3fn)
        epilogue = dict(eps=eps, weight_offset=weight_offset, out_scale=out_scale, out=out)
        return method(*(x.copy() for x in inputs), tag=int(tag), **epilogue)

    class AllReduceRmsNorm(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, *inputs, **fields):
            return norm(comm.all_reduce_rms_norm, inputs, **fields)

    class AllReduceLayerNorm(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, *inputs, **fields):
            return norm(comm.all_reduce_layer_norm, inputs, **fields)

    class AllGather(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, axis, tag, **_):
            parts = np.empty((comm.world_size, *x.shape), x.dtype)
            return (np.concatenate(comm.all_gather(x.copy(), parts, tag=int(tag)), axis),)

    class AllToAll(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, tag, **_):
            return (comm.all_to_all(x.copy(), np.empty_like(x), tag=int(tag)),)

    return ReferenceEvaluator(
        model, new_ops=[AllReduce, AllReduceRmsNorm, AllReduceLayerNorm, AllGather, AllToAll]
    )
