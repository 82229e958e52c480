"""The shapes of a model's inputs: as declared, and as trtexec's flags write them."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from onnx import GraphProto, ValueInfoProto

# By an input's name, or by a pattern in which * stands for any text. Text is as in the flags.
InputShapes = Mapping[str, Sequence[int]] | str


def parse(text: str) -> dict[str, list[int]]:
    """From NAME:1x2,OTHER:3. A name that holds a colon may be in single quotes."""
    shapes = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        if not (found := re.fullmatch(r"(.+):\s*(scalar|\d+(?:[xX]\d+)*)", entry)):
            raise ValueError(f"{entry!r} is not a name and a shape, such as input_ids:1x128")
        shapes[found[1].strip().strip("'")] = [int(it) for it in re.findall(r"\d+", found[2])]
    return shapes


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Without those that have a default, which TensorRT takes for constants."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def declared(value: ValueInfoProto) -> list[int | str]:
    """A dynamic extent is its name, which may be empty."""
    extents = value.type.tensor_type.shape.dim
    return [
        it.dim_value if it.HasField("dim_value") and it.dim_value >= 0 else it.dim_param
        for it in extents
    ]


def by_input(
    shapes: InputShapes, inputs: Mapping[str, Sequence[int | str]]
) -> dict[str, list[int]]:
    """Gives each shape to the inputs that it names, and checks it against their declared shapes."""
    found, shapes = {}, parse(shapes) if isinstance(shapes, str) else shapes
    # An input's own name overrides a pattern.
    for pattern, shape in sorted(shapes.items(), key=lambda it: it[0] in inputs):
        names = (
            [pattern] if pattern in inputs else [it for it in inputs if fnmatchcase(it, pattern)]
        )
        if not names:
            raise ValueError(f"the model has no input {pattern}: it has {', '.join(inputs)}")
        for name in names:
            pairs = zip(inputs[name], shape, strict=False)
            if len(shape) != len(inputs[name]) or any(
                isinstance(a, int) and a != b for a, b in pairs
            ):
                raise ValueError(
                    f"{name} cannot have the shape {list(shape)}: it is {list(inputs[name])}"
                )
            found[name] = list(shape)
    return found
