"""Runs ONNX models with our nodes in ONNX's own evaluator, over the host device."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


def evaluator(model, comm):
    class AllReduce(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, tag, **_):
            return (comm.all_reduce(x.copy(), tag=int(tag)),)

    class AllReduceRmsNorm(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, *inputs, eps, tag, **_):
            return comm.all_reduce_rms_norm(*(x.copy() for x in inputs), eps=eps, tag=int(tag))

    class AllGather(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, axis, tag, **_):
            parts = np.empty((comm.world_size, *x.shape), x.dtype)
            return (np.concatenate(comm.all_gather(x.copy(), parts, tag=int(tag)), axis),)

    class AllToAll(OpRun):
        op_domain = "trt_allreduce"

        def _run(self, x, tag, **_):
            return (comm.all_to_all(x.copy(), np.empty_like(x), tag=int(tag)),)

    return ReferenceEvaluator(model, new_ops=[AllReduce, AllReduceRmsNorm, AllGather, AllToAll])
