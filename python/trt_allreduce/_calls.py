"""Turns a collective's arrays into the arguments of its C function, or says what is wrong."""

from typing import Any, NamedTuple

import numpy

from ._arguments import element_type, parse_eps, require_summable, unsigned
from ._arrays import view_of
from ._errors import InvalidArgumentError
from ._tracing import refuse_if_tracing
from ._view import View

Shape = tuple[int, ...]


class Call(NamedTuple):
    function: str
    # Those between the communicator and the strategy.
    arguments: tuple[Any, ...]
    stream: int | None
    # A DLPack array lives as long as its view.
    views: tuple[View, ...]


def between(
    function: str,
    shards: tuple[int, int],
    x: Any,
    out: Any,
    device: str,
    stream: int | None,
    count: int | None,
    dtype: Any,
) -> Call:
    """A call from `x` to `out`, or to `x` again. They hold so many `shards` of one size."""
    refuse_if_tracing()
    if count is None and dtype is None:
        source = view_of(x, stream)
        stream = source.stream if stream is None else stream
        target = source if out is None else view_of(out, stream)
    else:
        source = _view_of_address(x, "x", count, shards[0], dtype)
        target = source if out is None else _view_of_address(out, "out", count, shards[1], dtype)
    element, count = source.dtype, source.count // shards[0]
    if function.startswith(("all_reduce", "reduce", "run_plan")):
        require_summable(element)
    source.require("x", device, written=out is None)
    if out is not None:
        target.require("out", device, written=True)
    is_split = shards != (1, 1)
    fits = (source.count, target.count) == (shards[0] * count, shards[1] * count)
    if not fits or target.dtype != element or (is_split and not _split_alike(x, out, shards)):
        rule = f"{function} takes {shards[0]} equal shards to {shards[1]}, on the first axis: "
        held = f"`x` holds {_contents(x, source)}"
        if out is not None:
            held += f", but `out` holds {_contents(out, target)}"
        raise InvalidArgumentError(rule * is_split + held)
    arguments = source.address, target.address, count * element.units, element.code
    return Call(f"trtar_{function}", arguments, stream, (source, target))


def rms_norm(arrays: dict[str, Any], eps: float, device: str, stream: int | None) -> Call:
    """`arrays` are by name, in the order of the C function. Only the bias may be None."""
    refuse_if_tracing()
    x = view_of(arrays["x"], stream)
    stream = x.stream if stream is None else stream
    require_summable(x.dtype)
    views = {
        name: view_of(it, stream) for name, it in arrays.items() if it is not None or name != "bias"
    }
    hidden = shape[-1] if (shape := _shape(arrays["x"])) else views["weight"].count
    for name, view in views.items():
        view.require(name, device, written=name.endswith("out"))
        is_row = name in ("weight", "bias")
        count, like = (hidden, (hidden,)) if is_row else (x.count, shape)
        fits = view.count == count and count % max(hidden, 1) == 0 and view.dtype == x.dtype
        if not fits or not _alike(_shape(arrays[name]), like):
            wanted = "one row of" if is_row else "like"
            raise InvalidArgumentError(
                f"`{name}` holds {_contents(arrays[name], view)}, "
                f"but must be {wanted} `x`, which holds {_contents(arrays['x'], x)}"
            )
    addresses = (views[name].address if name in views else None for name in arrays)
    arguments = *addresses, x.count // max(hidden, 1), hidden, parse_eps(eps), x.dtype.code
    return Call("trtar_all_reduce_rms_norm", arguments, stream, tuple(views.values()))


def _split_alike(x: Any, out: Any, shards: tuple[int, int]) -> bool:
    """An array of one axis is a plain buffer, and goes with any shape."""
    parts = []
    for array, count in zip((x, out), shards, strict=True):
        if len(shape := _squeezed(_shape(array))) > 1:
            if shape[0] % count:
                return False
            parts.append((shape[0] // count, *shape[1:]))
    return len(parts) < 2 or _alike(*parts)


def _alike(one: Shape, other: Shape) -> bool:
    """Not every array tells its shape."""
    return not one or not other or _squeezed(one) == _squeezed(other)


def _squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _shape(array: Any) -> Shape:
    return tuple(getattr(array, "shape", ()))


def _contents(array: Any, view: View) -> str:
    shape = _shape(array)
    return f"{view.count} {view.dtype.name}" + f" of shape {shape}" * (len(shape) > 1)


def _view_of_address(address: Any, name: str, count: int | None, shards: int, dtype: Any) -> View:
    if count is None or dtype is None or not isinstance(address, int | numpy.integer):
        raise InvalidArgumentError("`count` and `dtype` go together, and with addresses only")
    element = element_type(dtype)
    count = unsigned(count, "count", 64 - element.size.bit_length())
    return View(unsigned(address, name, 64), shards * count, element, None)
