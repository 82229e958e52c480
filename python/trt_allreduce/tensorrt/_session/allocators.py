"""The memory that TensorRT asks for during a run, when a shape depends on the data.

It comes from the rank's stream. TensorRT's own `cudaMalloc` would wait for a lock that the driver
holds while a peer copies such a shape to the host. That copy follows the peer's collective, which
waits for this rank.

The classes are made in functions, since their bases come from whichever TensorRT is loaded. A
class lives until the next garbage collection, so GPU memory is held by instances, not by closures.
"""

from collections import defaultdict
from typing import Any

from .._runtime import bindings
from .cuda import DeviceArray, Stream


def for_temporaries(stream: Stream) -> Any:
    """It reuses its blocks, so a capture, which follows a run of its shapes, allocates nothing."""
    base = bindings().IGpuAllocator

    class Allocator(base):  # type: ignore[misc, valid-type]
        def __init__(self, stream: Stream) -> None:
            base.__init__(self)
            self.stream, self.taken = stream, dict[int, DeviceArray]()
            self.unused = defaultdict[int, list[DeviceArray]](list)

        def allocate(self, nbytes: int, *_: int) -> int:
            # Sizes vary from run to run. Rounded up to a power of two, most find a block to reuse.
            blocks = self.unused[nbytes := 1 << (nbytes - 1).bit_length()]
            block = blocks.pop() if blocks else DeviceArray(self.stream, (), nbytes)
            self.taken[block.address] = block
            return block.address

        def deallocate(self, address: int, *_: int) -> bool:
            if block := self.taken.pop(address, None):
                self.unused[block.nbytes].append(block)
            return True

        def clear(self) -> None:
            self.taken.clear()
            self.unused.clear()

        # Their names from TensorRT 10, which also passes the stream.
        allocate_async, deallocate_async = allocate, deallocate

    return Allocator(stream)


def for_outputs(
    stream: Stream,
    most_bytes: dict[str, int],
    arrays: dict[str, DeviceArray],
    shapes: dict[str, tuple[int, ...]],
) -> Any:
    """It puts each output's memory into `arrays`, and its shape into `shapes`."""
    base = bindings().IOutputAllocator

    class Allocator(base):  # type: ignore[misc, valid-type]
        def __init__(self, *state: Any) -> None:
            base.__init__(self)
            self.stream, self.most_bytes, self.arrays, self.shapes = state

        def reallocate_output(self, name: str, memory: int, nbytes: int, *_: int) -> int:
            # TensorRT 8.6 asks for the size that the output had in the last run, and overruns it.
            array = DeviceArray(self.stream, (), max(nbytes, self.most_bytes[name]))
            self.arrays[name] = array
            return array.address

        # Its name from TensorRT 10, which also passes the stream.
        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator(stream, most_bytes, arrays, shapes)
