"""How much int8 raises a decoder's perplexity, with its sums on the host device's real kernels.

The terms of four ranks are rounded to a 16-bit type and summed. All else is in float32.
"""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from row_parallel import TOKENS, layers_of, load, terms_of
from trt_allreduce._comm.group import Group

RANKS = 4


def summed(group: Group, dtype: torch.dtype, layer: Any, x: torch.Tensor) -> torch.Tensor:
    terms = [it.to(dtype) for it in terms_of(layer, x, RANKS)]
    group.run(lambda comm: comm.all_reduce(terms[comm.rank]))
    return terms[0].float() + (0 if layer.bias is None else layer.bias)


def perplexity(model: Any, texts: torch.Tensor, dtype: torch.dtype, compression: str) -> float:
    with Group(["host"] * RANKS, compression=compression, allow_inexact=True) as group:
        for layer in layers_of(model):
            layer.forward = partial(summed, group, dtype, layer)
        losses = [model(it[None], labels=it[None]).loss.item() for it in texts]
    return math.exp(sum(losses) / len(losses))


def rows(name: str, text: str, count: int) -> Iterator[str]:
    model, texts = load(name, text, count)
    for dtype in torch.float16, torch.bfloat16:
        exact, rounded = (perplexity(model, texts, dtype, it) for it in ("off", "int8"))
        kind = str(dtype).removeprefix("torch.")
        yield f"| {name} | {kind} | {exact:.3f} | {rounded:.3f} | {rounded / exact - 1:+.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", help="their names on Hugging Face, or folders")
    parser.add_argument("--prompts", type=int, default=4, help=f"of {TOKENS} tokens (default: 4)")
    args = parser.parse_args()
    print("| Model | The sums' type | Exact | With `int8` | Change |\n" + "|---" * 5 + "|")
    for name in args.models:
        for row in rows(name, args.text.read_text(), args.prompts):
            print(row, flush=True)


if __name__ == "__main__":
    main()
