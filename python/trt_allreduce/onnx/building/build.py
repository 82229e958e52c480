"""`build`: an engine from each rank's model, unless the one that is there is up to date."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from ..._folder.identity import digest
from ..._folder.layout import Layout, engine_path, model_path, stamp_path
from ..._folder.replacing import commit, locked, staging
from ..._folder.stamp import Record, Stamp
from ..._native import driver
from ..._native.library import version
from ...tensorrt import _builder
from ..caching.attention import remove_copies
from ..caching.rewrite import rewrite_for_cache
from ..files import protos, saving, weights
from ..graph import passes, plugins
from ..graph.inputs import InputShapes, parse
from ..graph.shapes import Shapes
from .profile import Given, profile_of, profiles_for_cache


def build(
    folder: str | PathLike[str],
    *,
    min_shapes: InputShapes | None = None,
    opt_shapes: InputShapes | None = None,
    max_shapes: InputShapes | None = None,
    cache: Sequence[int] | str | None = None,
    level: int = 3,
    tf32: bool = True,
    timing_cache: str | PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> list[int]:
    """Writes `rank0.plan` and so on beside the ranks' models, and returns the ranks that it built.

    The shapes are the whole model's. In their place, a decoder may have `cache`, the largest batch
    and length for `Session.cache`. `progress` is given a line of text for each step.

    Raises ValueError or OSError for a bad folder or argument, and `Error` if TensorRT fails.
    """
    folder, say = Path(folder), progress or (lambda _: None)
    if level not in range(6):
        raise ValueError(f"the optimisation level is {level}: use 0 to 5")
    shapes = [
        parse(flag) if isinstance(flag, str) else {name: [*map(int, flag[name])] for name in flag}
        for flag in (min_shapes or {}, opt_shapes or {}, max_shapes or {})
    ]
    size = None if cache is None else _cache_size(cache)
    if size and any(shapes):
        raise ValueError("the size of a cache settles all the shapes: give one or the other")
    cache_path, timings = Path(timing_cache or folder / "timing.cache"), b""
    built: list[int] = []
    try:
        with locked(folder):
            layout = Layout.load(folder, "onnx")
            made_by = _builder.builder_version(), version(), driver.gpu_names()[:1]
            settings = digest(
                json.dumps([size or shapes, int(level), bool(tf32), made_by]).encode()
            )
            for rank in range(layout.ranks):
                source, target = model_path(folder, rank), engine_path(folder, rank)
                model = passes.load(source)
                plugins.check_fields(model)
                inputs = {source, *weights.data_files(model)}
                files = {str(it.relative_to(folder)): Record.of(it) for it in sorted(inputs)}
                stamp = Stamp(settings, files)
                if _is_up_to_date(folder, rank, stamp):
                    say(f"{target} is up to date")
                    continue
                say(f"building {target}, {rank + 1} of {layout.ranks}")
                for path in cache_path, target, stamp_path(folder, rank):
                    saving.check_replaceable(path, inputs)
                if not built and cache_path.exists():
                    timings = cache_path.read_bytes()
                how = settings_for(model, layout, rank, shapes, size, level, tf32)
                serialized, timings = _builder.build(source, how, timings, say)
                _store(folder, rank, serialized, stamp)
                built.append(rank)
    finally:
        # It may lie in another build's folder. Two builds that each held a lock could deadlock.
        if built and timings:
            saving.write(cache_path, timings)
    return built


def _cache_size(given: Sequence[int] | str) -> tuple[int, int]:
    text = "x".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    if not (found := re.fullmatch(r"\s*0*([1-9]\d*)\s*[xX]\s*0*([1-9]\d*)\s*", text)):
        raise ValueError(f"the cache is {given!r}: give its batch and its length, such as 1x4096")
    return int(found[1]), int(found[2])


def settings_for(
    model: ir.Model,
    layout: Layout,
    rank: int,
    shapes: Given,
    cache: tuple[int, int] | None,
    level: int,
    tf32: bool,
) -> _builder.Settings:
    types = partial(_types_in, model)
    if cache is None:
        profile = partial(profile_of, model.graph, given=shapes, layout=layout, rank=rank)
        return _builder.Settings(lambda names: [profile(names)], types, level, tf32)
    if _builder.major_version() == 8:
        remove_copies(model)
    profiles = profiles_for_cache(rewrite_for_cache(model).graph, *cache)
    return _builder.Settings(lambda _: profiles, types, level, tf32, protos.serialized(model))


def _types_in(model: ir.Model, names: list[str]) -> list[str | None]:
    shapes, values = Shapes(model), ir.convenience.create_value_mapping(model.graph)
    types = (shapes.type_of(values.get(name)) for name in names)
    return [it.numpy().name if it else None for it in types]


def _is_up_to_date(folder: Path, rank: int, wanted: Stamp) -> bool:
    target, stored = engine_path(folder, rank), Stamp.load(stamp_path(folder, rank))
    if stored is None or stored.settings != wanted.settings or not target.is_file():
        return False
    found = wanted.including(target.name, Record.of(target))
    if found.digests() != stored.digests():
        return False
    if found != stored:
        # The files were copied or touched. A stamp that says so spares a session from reading them.
        with suppress(OSError):
            _store_stamp(folder, rank, found)
    return True


def _store(folder: Path, rank: int, serialized: bytes, stamp: Stamp) -> None:
    target = engine_path(folder, rank)
    with staging(folder) as staged:
        engine_path(staged, rank).write_bytes(serialized)
        record = Record.of(engine_path(staged, rank))
        stamp.including(target.name, record).save(stamp_path(staged, rank))
        commit(staged)
    # Moving a file changes its ctime.
    _store_stamp(folder, rank, stamp.including(target.name, record.moved_to(target)))


def _store_stamp(folder: Path, rank: int, stamp: Stamp) -> None:
    with staging(folder) as staged:
        stamp.save(stamp_path(staged, rank))
        commit(staged)
