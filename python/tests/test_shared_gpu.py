"""Two ranks that are streams of GPU 0, as a `Session` has them."""

import time

import pytest
from support import need_module

from trt_allreduce._comm.group import Group
from trt_allreduce.tensorrt._session.cuda import max_blocks

TOKENS, DEPTH, WIDTH = 2048, 7168, 4096


@pytest.mark.gpu
def test_a_late_ranks_product_finds_room_beside_a_long_call():
    """With a cap that leaves only a few multiprocessors empty, this times out on an H100."""
    need_module("torch")
    import torch

    streams = [torch.cuda.Stream() for _ in range(2)]
    x, weight = (torch.ones(it, DEPTH).half().cuda() for it in (TOKENS, WIDTH))
    sums = [x.new_zeros(TOKENS, WIDTH) for _ in streams]
    torch.cuda.synchronize()

    def layers(comm):
        for turn in range(200):
            time.sleep(0.002 * (turn % 2 == comm.rank))
            with torch.cuda.stream(streams[comm.rank]):
                comm.matmul_all_reduce(x, weight, out=sums[comm.rank])
            streams[comm.rank].synchronize()
            comm.check()

    with Group([0, 0], timeout=2, max_blocks=max_blocks([0, 0])) as group:
        group.run(layers)
    assert all((it == 2 * DEPTH).all() for it in sums)
