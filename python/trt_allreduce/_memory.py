"""Registered memory, and arrays over it."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy

from ._device import HOST
from ._library import library


class Memory:
    """Bytes that the peers can address, from `Communicator.allocate`. Freed with this object."""

    def __init__(self, address: int, nbytes: int, device: str) -> None:
        self.address, self.nbytes, self.device = address, nbytes, device
        self._free = library().trtar_free

    def __del__(self) -> None:
        self._free(self.address)

    def __repr__(self) -> str:
        return f"<{self.nbytes} registered bytes at {self.address:#x} on {self.device}>"


def array_over(memory: Memory, shape: tuple[int, ...], dtype: Any) -> Any:
    """A tensor for a type of PyTorch's, else a NumPy or CuPy array. It keeps the memory alive."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        if memory.device == HOST:
            raw = torch.from_numpy(_host_bytes(memory))
        else:
            exported = SimpleNamespace(__cuda_array_interface__=_interface(memory), owner=memory)
            raw = torch.as_tensor(exported, device=memory.device)
        return raw.view(dtype)[: torch.Size(shape).numel()].view(shape)
    if memory.device == HOST:
        return numpy.ndarray(shape, dtype, _host_bytes(memory))
    import cupy

    gpu = int(memory.device.removeprefix("cuda:"))
    borrowed = cupy.cuda.UnownedMemory(memory.address, memory.nbytes, memory, gpu)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(borrowed, 0))


def _host_bytes(memory: Memory) -> Any:
    return numpy.asarray(SimpleNamespace(__array_interface__=_interface(memory), owner=memory))


def _interface(memory: Memory) -> dict[str, Any]:
    data = (memory.address, False)
    return {"version": 3, "shape": (memory.nbytes,), "typestr": "|u1", "data": data}
