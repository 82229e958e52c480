"""`split`, and the rewriter's nodes for sub-groups, on four ranks."""

import numpy as np
import onnx
import pytest
from support import on_host

import trt_allreduce as ta
from trt_allreduce.onnx import evaluator, rewrite


def test_four_ranks_sum_two_by_two_both_ways():
    def both(comm):
        with comm.split(comm.rank // 2) as row, comm.split(comm.rank % 2, -comm.rank) as column:
            sums = [part.all_reduce(np.float32([10**comm.rank]))[0] for part in (row, column)]
            return *sums, row.rank, column.rank, comm.split(None if comm.rank else 0) is None

    assert on_host(4, both) == [
        (11, 101, 0, 1, False),
        (11, 1010, 1, 1, True),
        (1100, 101, 0, 0, True),
        (1100, 1010, 1, 0, True),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"), [([-1], "`color` is -1"), ([0, "a"], "`key` is 'a'")]
)
def test_a_bad_color_or_key_is_refused(arguments, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        on_host(1, lambda comm: comm.split(*arguments))


def rank_model(folder, rank, given_rank):
    """Sums over its row, and then over its column with that sum as the residual of a norm."""
    node = 'DistCollective<collective_operation="{}", reduce_op="sum", nb_rank=4, groups={}>'.format
    row, column = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2 + 2, rank % 2]
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
        part (float[1, 2] x) => (float[1, 2] h, float[1, 2] y, float[2, 2] g)
        <float[2] w = {{1, 1}}> {{
            r = {node("all_reduce", row)}(x)
            c = {node("all_reduce", column)}(x)
            h = Add(c, r)
            y = RMSNormalization(h, w)
            g = {node("all_gather", column)}(x)
        }}""")
    onnx.save(model, folder / f"in{rank}.onnx")
    report = rewrite(folder / f"in{rank}.onnx", folder / f"rank{rank}.onnx", rank=given_rank)
    assert (len(report.rewritten), report.fused) == (3, [])
    return onnx.load(folder / f"rank{rank}.onnx")


def test_the_rewriter_names_each_sub_group_by_its_ranks(tmp_path):
    models = [rank_model(tmp_path, rank, rank) for rank in range(4)]
    ours = (node for node in models[1].graph.node if node.domain)
    fields = [
        [onnx.helper.get_node_attr_value(it, name) for name in ("group", "rank", "world_size")]
        for it in ours
    ]
    assert fields == [[b"tp:ranks=0,1", 1, 2], [b"tp:ranks=3,1", 1, 2], [b"tp:ranks=3,1", 1, 2]]

    def run(comm):
        h, _, g = evaluator(models[comm.rank], comm).run(
            None, {"x": np.float32([[10**comm.rank] * 2])}
        )
        return h[0, 0], *g[:, 0]

    assert on_host(4, run) == [(112, 100, 1), (1021, 1000, 10), (1201, 100, 1), (2110, 1000, 10)]
    with pytest.raises(ValueError, match=r"runs on the ranks \[0, 1\], and not on 2"):
        rank_model(tmp_path, 0, 2)
