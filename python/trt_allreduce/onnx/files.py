"""Reads and writes a model without ever holding its external data in memory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from .graphs import tensors

# ONNX asks for offsets that can be mapped.
PAGE_BYTES = 4096


@dataclass(frozen=True)
class Extent:
    """Where an external tensor's bytes lie."""

    tensor: TensorProto
    file: Path
    offset: int
    length: int


def load(source: Path) -> ModelProto:
    try:
        model = ModelProto.FromString(source.read_bytes())
    except DecodeError:
        raise ValueError(f"{source} is not a binary ONNX model, or is cut short") from None
    if not model.HasField("graph") or not model.opset_import:
        raise ValueError(f"{source} is not a whole ONNX model: it has no graph or no opset")
    return model


def save(model: ModelProto, source: Path, target: Path) -> None:
    """Beside its source, a model shares the data files. Elsewhere it gets one of its own."""
    external = (t for t in tensors(model) if t.data_location == TensorProto.EXTERNAL)
    extents = [_extent(tensor, source.parent) for tensor in external]
    inputs = {source, *(extent.file for extent in extents)}
    with ExitStack() as outputs:
        model_file = outputs.enter_context(_replacing(target, inputs))
        if extents and not target.parent.samefile(source.parent):
            # Named after the model, since the ranks' own data files often share one name.
            data = target.with_name(f"{target.name}.data")
            _gather(extents, outputs.enter_context(_replacing(data, inputs)), data.name)
        model_file.write(model.SerializeToString())


def _extent(tensor: TensorProto, folder: Path) -> Extent:
    # In a damaged file, protobuf gives bytes for text that is not UTF-8.
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    location = Path(os.path.normpath(entries.get("location", "")))
    subject = f"the data of tensor {tensor.name!r}"
    if location.is_absolute() or ".." in location.parts:
        raise ValueError(f"{subject} lies outside the model's folder, in {location}")
    file = folder / location
    if not file.is_file():
        raise ValueError(f"{subject} is missing: there is no file {file}")
    numbers = [entries.get(key, "0") for key in ("offset", "length")]
    if not all(number.isdecimal() for number in numbers):
        raise ValueError(f"{subject} has a malformed offset or length: {numbers}")
    offset, length = map(int, numbers)
    size = file.stat().st_size
    if offset + length > size:
        raise ValueError(f"{subject} ends at byte {offset + length}, but {file} has {size}")
    return Extent(tensor, file, offset, length if "length" in entries else size - offset)


def _gather(extents: list[Extent], out: BinaryIO, location: str) -> None:
    starts = {}
    for file in dict.fromkeys(extent.file for extent in extents):
        out.write(bytes(-out.tell() % PAGE_BYTES))
        starts[file] = out.tell()
        with file.open("rb") as data:
            shutil.copyfileobj(data, out)
    for extent in extents:
        offset = starts[extent.file] + extent.offset
        del extent.tensor.external_data[:]
        for key, value in ("location", location), ("offset", offset), ("length", extent.length):
            extent.tensor.external_data.add(key=key, value=str(value))


@contextmanager
def _replacing(path: Path, inputs: set[Path]) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, and never in place of an input."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"{path} is part of the input: choose another output")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device: name a file to write")
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
