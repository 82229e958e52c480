"""A reduce-scatter by max or min, as Polygraphy writes to split an input, needs no NCCL."""

import numpy as np
import onnx
import pytest
from support import on_host, terms

from trt_allreduce.onnx import Rewritten, evaluator, rewrite

RANKS = 3


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize(("reduce_op", "reduce"), [("max", np.max), ("min", np.min)])
def test_each_rank_gets_its_part_of_the_reduction(tmp_path, opset, reduce_op, reduce):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": {opset}]>
        shard (float[tokens, 4] x) => (float[part, 4] y) {{
            s = DistCollective<
                collective_operation="reduce_scatter", reduce_op="{reduce_op}", nb_rank={RANKS}>(x)
            y = Neg(s)
        }}""")
    onnx.save(model, tmp_path / "in.onnx")
    report = rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (report.rewritten, report.left_alone) == ([Rewritten("s", 1)], [])
    model = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(model, full_check=True)

    inputs = [terms(rank, (2 * RANKS, 4), np.float32) for rank in range(RANKS)]
    parts = on_host(RANKS, lambda comm: evaluator(model, comm).run(None, {"x": inputs[comm.rank]}))
    np.testing.assert_array_equal(np.concatenate([y for (y,) in parts]), -reduce(inputs, axis=0))
