"""From a decoder to its ranks' models. Each step is skipped if its files are up to date."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from trt_allreduce.onnx import shard


def digests(paths: Iterable[Path]) -> str:
    """Dates would not do: a copy may keep them, and a link may be pointed at an older file."""

    def digest(path: Path) -> str:
        state = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
        return state.hexdigest()

    with ThreadPoolExecutor() as pool:
        return " ".join(pool.map(digest, sorted(filter(Path.is_file, paths))))


def make_unless_current(made: Path, source: str, make: Callable[[], object]) -> None:
    """Records `source` beside the folder of `made`, once that is whole."""
    made.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{made.parent}.source", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read() != source or not made.exists():
            record.truncate(0)
            shutil.rmtree(made.parent)
            made.parent.mkdir()
            make()
            record.write(source)


def exported(model: str, dtype: str, folder: Path) -> Path:
    """The folder of Optimum's export, which has the cache as inputs and outputs."""
    if Path(model, "model.onnx").exists():
        return Path(model)
    export, revision = folder / "export", None
    if not Path(model).is_dir():
        from huggingface_hub import hf_hub_download

        # The Hub's cache has a folder for each commit.
        revision = Path(hf_hub_download(model, "config.json")).parent.name

    def make() -> None:
        from optimum.exporters.onnx import onnx_export_from_model
        from transformers import AutoModelForCausalLM, AutoTokenizer

        # With its default attention, a float16 model is exported with a residual in float32.
        loaded = AutoModelForCausalLM.from_pretrained(
            model, revision=revision, dtype=dtype, attn_implementation="eager"
        )
        # TensorRT 8.6 parses no opset above 17.
        onnx_export_from_model(
            loaded, export, 17, task="text-generation-with-past", do_validation=False
        )
        AutoTokenizer.from_pretrained(model, revision=revision).save_pretrained(export)

    make_unless_current(export / "model.onnx", revision or digests(Path(model).iterdir()), make)
    return export


def split(export: Path, folder: Path, ranks: int, fusion: str) -> None:
    """`fusion` is "unfused", "norms" or "products"."""
    model = export / "model.onnx"

    def make() -> None:
        if ranks > 1:
            shard(
                model, folder, ranks, fuse=fusion != "unfused", fuse_products=fusion == "products"
            )
        else:
            # `build` and a `Session` also take a folder whose only rank is the whole model.
            onnx.save(onnx.load(model), folder / "rank0.onnx", save_as_external_data=True)

    weights = onnx.load(model, load_external_data=False).graph.initializer
    data = {
        export / it.value for one in weights for it in one.external_data if it.key == "location"
    }
    source = f"{ranks} {fusion} {digests([model, *data])}"
    make_unless_current(folder / "rank0.onnx", source, make)
