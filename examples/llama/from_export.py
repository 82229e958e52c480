"""Generates text with any decoder that Optimum has exported, split over the GPUs of one process.

optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct --opset 17 export
python from_export.py export "The capital of France is" --devices 0,1
"""

import argparse
import json
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import trt_allreduce as ta
from trt_allreduce.onnx import build, shard

PAST, PRESENT = "past_key_values", "present"


def prepare(model: Path, devices: list[str], context: int, level: int) -> Path:
    """The ranks' folder. It stays beside the model, so that a later run builds nothing."""
    folder = model.with_name(f"ranks-{len(devices)}")
    layout = folder / "layout.json"
    if not layout.exists() or layout.stat().st_mtime < model.stat().st_mtime:
        shard(model, folder, len(devices))
    if "host" not in devices:
        inputs = onnx.load(model, load_external_data=False).graph.input
        cache = next(it for it in inputs if it.name.startswith(PAST))
        _, heads, _, size = (it.dim_value for it in cache.type.tensor_type.shape.dim)

        def shapes(new: int, past: int, total: int) -> dict[str, list[int]]:
            return {
                "*_ids": [1, new],
                "attention_mask": [1, total],
                f"{PAST}*": [1, heads, past, size],
            }

        build(
            folder,
            min_shapes=shapes(1, 0, 1),
            opt_shapes=shapes(1, context - 1, context),
            # TensorRT checks that the largest shapes fit together, though no call has them all.
            max_shapes=shapes(context, context, 2 * context),
            level=level,
            progress=print,
        )
    return folder


def greedy_tokens(session: Any, prompt: list[int]) -> Iterator[int]:
    cache = {
        name: np.zeros((1, it.shape[1], 0, it.shape[3]))
        for name, it in session.inputs.items()
        if name.startswith(PAST)
    }
    new, length = prompt, len(prompt)
    while True:
        inputs = {
            "input_ids": np.array([new]),
            "position_ids": np.arange(length - len(new), length)[None],
            "attention_mask": np.ones((1, length), np.int64),
        }
        # Some exports compute the positions themselves.
        inputs = {name: it for name, it in inputs.items() if name in session.inputs}
        outputs = session.run(inputs | cache, keep=f"{PRESENT}*")
        cache = {name: outputs[name.replace(PAST, PRESENT)] for name in cache}
        new, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield new[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("export", type=Path, help="the folder that Optimum wrote")
    add("prompt")
    add("--devices", default="0,1", help="each rank's GPU, or host,host (default: 0,1)")
    add("--tokens", type=int, default=32, help="the most to generate (default: 32)")
    add("--context", type=int, default=1024, help="the engines' longest text (default: 1024)")
    add("--level", type=int, default=3, help="how hard the builder tries, 0 to 5 (default: 3)")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.export / "tokenizer.json"))
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 0 < args.tokens <= args.context - len(prompt):
        parser.error("the prompt and --tokens must not be empty, and must fit in --context")
    stop = np.ravel(json.loads((args.export / "config.json").read_bytes()).get("eos_token_id"))

    devices = args.devices.replace(",", " ").split()
    folder = prepare(args.export / "model.onnx", devices, args.context, args.level)
    with ta.tensorrt.Session(folder, devices) as session:
        tokens = takewhile(lambda it: it not in stop, greedy_tokens(session, prompt))
        print(tokenizer.decode(prompt + list(islice(tokens, args.tokens))))


if __name__ == "__main__":
    main()
