"""A communicator for the ranks of one of PyTorch's process groups."""

from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator, unique_id


def communicator_of(
    group: Any = None, device: str | int | torch.device = "cuda", **settings: Any
) -> Communicator:
    """Every rank of the group, by default the world, calls it. `settings` are `Communicator`'s."""
    ids = [unique_id()]
    dist.broadcast_object_list(ids, group=group, group_src=0)
    return Communicator(
        dist.get_world_size(group), ids[0], dist.get_rank(group), str(device), **settings
    )
