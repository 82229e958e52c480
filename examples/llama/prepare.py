"""From a decoder to its ranks' engines. Each step is skipped if its files are up to date."""

import shutil
from pathlib import Path

import onnx

from trt_allreduce.onnx import build, shard

PAST, PRESENT = "past_key_values", "present"


def is_newer(made: Path, source: Path) -> bool:
    """A name on the Hub has no files, and so counts as unchanged."""
    times = [it.stat().st_mtime for it in source.glob("*") if it.is_file()]
    return made.exists() and made.stat().st_mtime >= max(times, default=0)


def exported(model: str, dtype: str, folder: Path) -> Path:
    """The folder of Optimum's export, which has the cache as inputs and outputs."""
    if Path(model, "model.onnx").exists():
        return Path(model)
    export, unfinished = folder / "export", folder / "unfinished"
    if not is_newer(export / "model.onnx", Path(model)):
        from optimum.exporters.onnx import onnx_export_from_model
        from transformers import AutoModelForCausalLM, AutoTokenizer

        # With its default attention, a float16 model is exported with a residual in float32.
        loaded = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation="eager"
        )
        # TensorRT 8.6 parses no opset above 17.
        onnx_export_from_model(
            loaded, unfinished, 17, task="text-generation-with-past", do_validation=False
        )
        AutoTokenizer.from_pretrained(model).save_pretrained(unfinished)
        shutil.rmtree(export, ignore_errors=True)
        unfinished.rename(export)
    return export


def split(export: Path, folder: Path, ranks: int, fuse: bool) -> None:
    if is_newer(folder / f"rank{ranks - 1}.onnx", export):
        return
    if ranks > 1:
        shard(export / "model.onnx", folder, ranks, fuse=fuse)
        return
    # `build` and a `Session` also take a folder whose only rank is the whole model.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    onnx.save(onnx.load(export / "model.onnx"), folder / "rank0.onnx", save_as_external_data=True)


def build_engines(export: Path, folder: Path, context: int, level: int) -> None:
    """For one sequence of up to `context` tokens, any number of which may be new."""
    inputs = onnx.load(export / "model.onnx", load_external_data=False).graph.input
    cache = next(it for it in inputs if it.name.startswith(PAST))
    _, heads, _, size = (it.dim_value for it in cache.type.tensor_type.shape.dim)

    def shapes(new: int, past: int) -> dict[str, list[int]]:
        return {
            "*_ids": [1, new],
            "attention_mask": [1, new + past],
            f"{PAST}*": [1, heads, past, size],
        }

    build(
        folder,
        min_shapes=shapes(1, 0),
        opt_shapes=shapes(1, context - 1),
        max_shapes=shapes(context, context),
        level=level,
        tf32=False,
        progress=print,
    )
