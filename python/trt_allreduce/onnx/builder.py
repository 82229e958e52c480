"""`build`: an engine from each rank's model, unless the one that is there is up to date."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from pathlib import Path

from onnx import ModelProto

from .. import _driver
from .._folder import Layout, engine_path, model_path, stamp_path
from .._library import version
from . import engine, files
from .input_shapes import InputShapes, by_input, declared, inputs_of


def build(
    folder: str | PathLike[str],
    *,
    min_shapes: InputShapes | None = None,
    opt_shapes: InputShapes | None = None,
    max_shapes: InputShapes | None = None,
    level: int = 3,
    tf32: bool = True,
    timing_cache: str | PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> list[int]:
    """Writes `rank0.plan` and so on beside the ranks' models, and returns the ranks that it built.

    The shapes are the whole model's. `progress` is given a line of text for each step.

    Raises ValueError or OSError for a bad folder or argument, and `Error` if TensorRT fails.
    """
    folder, say = Path(folder), progress or (lambda _: None)
    layout = Layout.load(folder, "onnx")
    if level not in range(6):
        raise ValueError(f"the optimisation level is {level}: use 0 to 5")
    cache_path, built = Path(timing_cache or folder / "timing.cache"), []
    for rank in range(layout.ranks):
        source, target = model_path(folder, rank), engine_path(folder, rank)
        model = files.load(source)
        profile = _profile(model, layout, rank, [min_shapes, opt_shapes, max_shapes])
        settings, inputs = engine.Settings(profile, level, tf32), files.paths_of(model, source)
        stamp, key = stamp_path(folder, rank), _key(source, inputs, settings)
        if target.exists() and stamp.exists() and stamp.read_bytes() == _stamp(key, target):
            say(f"{target} is up to date")
            continue
        say(f"building {target}, {rank + 1} of {layout.ranks}")
        files.check_replaceable(cache_path, inputs)
        cache = cache_path.read_bytes() if cache_path.exists() else b""
        serialized, cache = engine.build(model, source, settings, cache, say)
        for path, content in (target, serialized), (cache_path, cache):
            with files.replacing(path, inputs) as file:
                file.write(content)
        stamp.write_bytes(_stamp(key, target))
        built.append(rank)
    return built


def _profile(
    model: ModelProto, layout: Layout, rank: int, given: list[InputShapes | None]
) -> engine.Profile:
    """As in trtexec, a bound that is not given is the optimum."""
    own = {value.name: declared(value) for value in inputs_of(model.graph)}
    whole = {name: layout.whole_shape(name, shape) for name, shape in own.items()}
    least, best, most = (by_input(shapes or {}, whole) for shapes in given)
    profile = {}
    for name, shape in whole.items():
        if all(isinstance(extent, int) for extent in shape):
            continue
        if (optimum := best.get(name, most.get(name))) is None:
            raise ValueError(
                f"the input {name} has the dynamic shape {shape}: give its optimum or its largest "
                "shape"
            )
        bounds = [least.get(name, optimum), optimum, most.get(name, optimum)]
        if not all(a <= b <= c for a, b, c in zip(*bounds, strict=True)):
            raise ValueError(
                f"the least, optimum and largest shapes of {name} are not in order: {bounds}"
            )
        profile[name] = [layout.own_shape(name, bound, rank) for bound in bounds]
    return profile


def _key(source: Path, inputs: set[Path], settings: engine.Settings) -> str:
    """Of all that an engine depends on. External data is large, so its date stands in."""
    data = sorted(
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs - {source}
    )
    made_by = engine.builder_version(), version(), _driver.gpu_names()[:1]
    return hashlib.sha256(
        source.read_bytes() + json.dumps([data, asdict(settings), made_by]).encode()
    ).hexdigest()


def _stamp(key: str, target: Path) -> bytes:
    return f"{key} {target.stat().st_size}\n".encode()
