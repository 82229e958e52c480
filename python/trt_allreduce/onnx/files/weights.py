"""A model's tensors. Those in external data are read only while they are used."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

Tensor = ir.TensorProtocol


def map_tensors(model: ir.Model, change: Callable[[Any], Tensor]) -> list[Tensor]:
    """Replaces each initializer and tensor attribute, at any depth, and returns the new ones."""
    found, graphs = [], [model.graph, *(it.graph for it in model.functions.values())]
    # The loop also visits the subgraphs that it appends.
    for graph in graphs:
        for value in graph.initializers.values():
            value.const_value = tensor = change(value.const_value)
            found.append(tensor)
        for node in graph:
            for name, given in node.attributes.items():
                if given.type == ir.AttributeType.GRAPH and not given.is_ref():
                    graphs.append(given.value)
                elif given.type == ir.AttributeType.TENSOR and not given.is_ref():
                    found.append(change(given.value))
                    node.attributes[name] = ir.AttrTensor(name, found[-1], given.doc_string)
    return found


def tensors(model: ir.Model) -> list[Tensor]:
    return map_tensors(model, lambda tensor: tensor)


def initializers(model: ir.Model) -> list[ir.Value]:
    """Those of subgraphs too."""
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def bytes_of(values: Iterable[ir.Value]) -> int:
    return sum(it.const_value.nbytes for it in values if it.const_value is not None)


def data_files(model: ir.Model) -> list[Path]:
    external = (it for it in tensors(model) if isinstance(it, ir.ExternalTensor))
    return sorted(set(map(file_of, external)))


def file_of(tensor: ir.ExternalTensor) -> Path:
    # In a damaged file, protobuf gives bytes for text that is not UTF-8.
    return Path(tensor.base_dir, os.path.normpath(str(tensor.location)))


def attach(tensor: Tensor, folder: Path) -> None:
    """Tells a tensor its model's folder, and refuses one whose data is not all there."""
    subject = f"the tensor {tensor.name!r}"
    if not tensor.dtype or min(tensor.shape.numpy(), default=0) < 0:
        raise ValueError(f"{subject} has a malformed type or shape")
    if tensor.dtype == ir.DataType.STRING:
        return
    if isinstance(tensor, ir.ExternalTensor):
        if (location := file_of(tensor)).is_absolute() or ".." in location.parts:
            raise ValueError(f"{subject} lies outside the model's folder, in {location}")
        tensor.base_dir = folder
        if not (file := file_of(tensor)).is_file():
            raise ValueError(f"the data of {subject} is missing: there is no file {file}")
        offset, size = tensor.offset or 0, file.stat().st_size
        found = tensor.nbytes if tensor.length is None else tensor.length
        if offset < 0:
            raise ValueError(f"{subject} starts at {offset}, but its offset must be non-negative")
        if offset + found > size:
            raise ValueError(f"{subject} ends at byte {offset + found}, but {file} has {size}")
    else:
        found = len(tensor.tobytes())
    if found < tensor.nbytes:
        raise ValueError(f"{subject} has {found} bytes, but its shape needs {tensor.nbytes}")


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or for an external one a stand-in that maps its file anew for each read.

    onnx-ir's own reader refuses links, and the Hugging Face cache keeps every file behind one.
    Its mappings also stay resident, and so would grow to the size of the model.
    """
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor

    def mapped() -> Tensor:
        start, size = tensor.offset or 0, tensor.nbytes
        data = np.memmap(file_of(tensor), "u1", "r", start, size) if size else np.zeros(0, "u1")
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape)
        return ir.Tensor(data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()))

    return ir.LazyTensor(mapped, tensor.dtype, tensor.shape, name=tensor.name)


def part(tensor: Tensor, masks: dict[int, Any]) -> Tensor:
    """The elements that a mask keeps on each of some axes. They are cut out only when read."""

    def cut() -> Tensor:
        array = readable(tensor).numpy()
        for axis, mask in masks.items():
            array = array.compress(mask, axis)
        return ir.Tensor(array, tensor.dtype)

    whole = tensor.shape.numpy()
    shape = [int(masks[axis].sum()) if axis in masks else it for axis, it in enumerate(whole)]
    return ir.LazyTensor(cut, tensor.dtype, ir.Shape(shape))
