"""Gives the ranks that `shard` writes their split's id, and puts them in their folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import onnx_ir as ir

from ..._folder import identity, replacing
from ..._folder.layout import LAYOUT_FILE, Layout, data_path, engine_path, model_path, stamp_path
from ..._native.library import limits
from ..files import weights
from ..files.saving import check_replaceable, data_files_of
from . import progress

# The split's id holds a digest of the ranks' files, and those hold the id. So they are written with
# this in place of the digest. It is as long as any other, so replacing it moves no byte of a model.
_PLACEHOLDER = identity.digest(b"placeholder")


@contextmanager
def replacing_ranks(folder: Path, layout: Layout, inputs: set[Path]) -> Iterator[tuple[Path, str]]:
    """A place and a provisional id for `write_rank`. What it writes replaces the folder's ranks.

    Refuses to replace one of `inputs`, or a file of the user's.
    """
    if not (nearest := next(filter(Path.exists, (folder, *folder.absolute().parents)))).is_dir():
        raise ValueError(f"{nearest} is a file: name a folder to write")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing.locked(folder), replacing.staging(folder) as staged:
        for path in folder / LAYOUT_FILE, *(model_path(folder, it) for it in range(layout.ranks)):
            check_replaceable(path, inputs)
        earlier = Layout.stored(folder)
        obsolete = list(_earlier_ranks(folder, earlier, layout.ranks))
        for path in obsolete:
            check_replaceable(path, inputs)
        yield staged, (provisional := identity.split_id(_PLACEHOLDER, bool(layout.splits)))
        layout = replace(layout, id=_give_id(staged, layout, provisional))
        layout.save(staged)
        for rank in range(limits().world_size if layout != earlier else 0):
            obsolete += filter(Path.is_file, [engine_path(folder, rank), stamp_path(folder, rank)])
        replacing.commit(staged, obsolete)


def write_rank(model: ir.Model, staged: Path, rank: int, split: str) -> None:
    data = data_path(staged, rank, split).name
    total = weights.bytes_of(weights.initializers(model))
    with progress.bar(desc=f"writing rank {rank}", total=total, unit="B", unit_scale=True) as bar:

        def written(tensor: weights.Tensor, _: object) -> None:
            bar.update(tensor.nbytes)

        path = model_path(staged, rank)
        ir.save(model, path, external_data=data, size_threshold_bytes=1024, callback=written)


def _earlier_ranks(folder: Path, layout: Layout | None, new_ranks: int) -> Iterator[Path]:
    """The models and the data that `shard` has written into the folder before."""
    for rank in range(limits().world_size):
        model = model_path(folder, rank)
        split = identity.split_in(model) if model.is_file() else None
        is_in_the_way = rank < new_ranks and model.exists() and not (layout or split)
        if is_in_the_way or identity.is_of_job(split):
            raise ValueError(
                f"{model} was not written by `shard`: move it away, or choose another folder"
            )
        if layout and rank < layout.ranks and not layout.id:
            yield from (model, model.with_name(f"{model.name}.data"))
        elif split or (layout and rank < layout.ranks):
            yield from (model, *data_files_of(model))


def _give_id(staged: Path, layout: Layout, provisional: str) -> str:
    """The files follow from the graph, the weights and the options alone, and so does the id."""
    files = progress.bar(sorted(staged.iterdir()), "hashing", unit="file")
    content = json.dumps([asdict(layout), *map(identity.file_digest, files)])
    digest = identity.digest(content.encode())
    split = provisional.replace(_PLACEHOLDER, digest)
    for rank in range(layout.ranks):
        path = model_path(staged, rank)
        path.write_bytes(path.read_bytes().replace(_PLACEHOLDER.encode(), digest.encode()))
        data = data_path(staged, rank, provisional).rename(data_path(staged, rank, split))
        with data.open("ab") as file:
            file.write(identity.trailer(split, rank))
    return split
