"""Has TensorRT build one rank's engine, with the settings that the plugins need."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import Error, UnavailableError
from ._runtime import bindings, creator_of, is_rtx, logger


@dataclass(frozen=True)
class Settings:
    # Takes the names of the inputs that are shape tensors, which only TensorRT can tell. A profile
    # has the least, the optimum and the largest of each input's shapes, or a shape tensor's values.
    profiles: Callable[[list[str]], list[dict[str, list[list[int]]]]]
    # Takes names of tensors, and gives NumPy's names of their types in the model, where known.
    types: Callable[[list[str]], list[str | None]]
    level: int
    tf32: bool
    # A serialised model to build in place of the file's. Its external data is the file's.
    content: bytes | None = None


def builder_version() -> str:
    trt = bindings()
    if not hasattr(trt, "OnnxParser"):
        raise UnavailableError(f"{trt.__name__} cannot build engines: install `tensorrt`")
    return str(trt.__version__)


def major_version() -> int:
    return int(builder_version().partition(".")[0])


def build(
    path: Path, settings: Settings, cache: bytes, say: Callable[[str], None]
) -> tuple[Any, Any]:
    """The engine, and the timing cache with what its build has added."""
    trt = bindings()
    creator_of("AllReduce")
    builder, major = trt.Builder(logger()), major_version()
    # Ranks build apart, and must end up with the same type for each collective. A strongly typed
    # network keeps the model's types. TensorRT 8.6 has none. 11 and RTX have no other kind.
    flag = {8: "EXPLICIT_BATCH", 10: "STRONGLY_TYPED"}.get(major)
    network = builder.create_network(
        1 << int(getattr(trt.NetworkDefinitionCreationFlag, flag)) if flag else 0
    )
    # It would warn of every optional field that a node of ours leaves out.
    errors_only = trt.Logger(trt.Logger.ERROR)
    parser = trt.OnnxParser(network, errors_only)
    content, name = settings.content, str(path)
    if not (parser.parse(content, name) if content else parser.parse_from_file(name)):
        raise Error(f"TensorRT cannot parse {path}: {parser.get_error(0)}")

    config = builder.create_builder_config()
    # A communicator runs one call at a time, and with auxiliary streams TensorRT may start two.
    config.max_aux_streams = 0
    config.builder_optimization_level = settings.level
    if not settings.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    inputs = map(network.get_input, range(network.num_inputs))
    shape_tensors = [it.name for it in inputs if it.is_shape_tensor]
    # Even static inputs get a profile. Without one, 8.6 may fail to describe an output whose shape
    # depends on the data.
    for ranges in settings.profiles(shape_tensors):
        profile = builder.create_optimization_profile()
        for name, bounds in ranges.items():
            (profile.set_shape_input if name in shape_tensors else profile.set_shape)(name, *bounds)
        config.add_optimization_profile(profile)
    if major == 8:
        _configure_version_8(trt, network, config, settings)
    else:
        config.progress_monitor = _monitor(trt, say)
    # TensorRT-RTX times no kernels, and logs errors if it is given a cache but has no GPU.
    timings = None if is_rtx(trt) else _set_timing_cache(config, cache)
    if (serialized := builder.build_serialized_network(network, config)) is None:
        causes = [
            f". The input {name} decides a shape, and was to range from {ranges[name][0]} to "
            f"{ranges[name][2]}: give other values as its shapes"
            for name in shape_tensors
        ]
        raise Error(f"TensorRT cannot build {path}: its log says why{''.join(causes)}")
    return serialized, cache if timings is None else timings.serialize()


def _set_timing_cache(config: Any, cache: bytes) -> Any:
    timings = config.create_timing_cache(cache)
    # It is only a cache, so one that is damaged, or is of another version or GPU, is replaced.
    if timings is None or not config.set_timing_cache(timings, False):
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    return timings


def _configure_version_8(trt: ModuleType, network: Any, config: Any, settings: Settings) -> None:
    # With its default tactics, it would need all of cuDNN and cuBLAS.
    config.set_tactic_sources(0)
    # A `Session` has an execution context for each of its graphs.
    config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    # It reports float32 for the inner tensors of a float16 model, so the types come from the model.
    types = settings.types([layer.get_output(0).name for layer in network])
    if "float16" not in types:
        return
    # Left to itself, it would also compute a norm's squares and rotary angles in float16.
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    kinds, pins = trt.LayerType, {"float16": trt.float16, "float32": trt.float32}
    computing = kinds.MATRIX_MULTIPLY, kinds.SOFTMAX, kinds.ELEMENTWISE, kinds.REDUCE, kinds.UNARY
    for layer, element_type in zip(network, types, strict=True):
        is_pinned = layer.type in (kinds.PLUGIN_V2, *computing)
        if is_pinned and (dtype := pins.get(element_type or "")) is not None:
            layer.precision = dtype
            for index in range(layer.num_outputs):
                layer.set_output_type(index, dtype)


def _monitor(trt: Any, say: Callable[[str], None]) -> Any:
    """Reports each tenth of the builder's outer phases."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._depths: dict[str, int] = {}
            self._steps: dict[str, int] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self._depths[name], self._steps[name] = self._depths.get(parent or "", 0) + 1, steps

        def step_complete(self, name: str, step: int) -> bool:
            steps = max(self._steps.get(name, 1), 1)
            if self._depths.get(name, 0) <= 2 and 10 * (step + 1) // steps > 10 * step // steps:
                say(f"  {name}: {step + 1} of {steps}")
            return True

        def phase_finish(self, name: str) -> None:
            del self._steps[name]

    return Monitor()
