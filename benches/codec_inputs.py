"""Writes what the codecs are timed on into a folder: a real model's terms, and random bits."""

import argparse
from pathlib import Path

import numpy as np
import torch

from jobs import RANKS, codec_input
from row_parallel import layers_of, load, terms_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent.parent / "docs/protocol.md"
# Eight tokens of every sum make a megabyte a rank. The first token has the largest channels.
TOKEN_STRIDE = 128


def write_activations(folder: Path) -> None:
    model, prompt = load(MODEL, TEXT.read_text(), 1)
    inputs = []
    for layer in layers_of(model):
        layer.register_forward_pre_hook(lambda it, x: inputs.append((it, x[0][0, ::TOKEN_STRIDE])))
    model(prompt)
    for ranks in RANKS:
        terms = torch.cat([torch.stack(terms_of(layer, x, ranks)) for layer, x in inputs], dim=1)
        terms.numpy().tofile(codec_input(folder, "activations", ranks))


def write_random_bits(folder: Path) -> None:
    """Of bfloat16, but for the infinities and the NaNs, which `bench` refuses."""
    for ranks in RANKS:
        bits = np.random.default_rng(ranks).integers(1 << 16, size=1 << 18, dtype=np.uint32)
        numbers = (bits << 16).view(np.float32)
        numbers[np.isfinite(numbers)].tofile(codec_input(folder, "random bits", ranks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_activations(folder)
    write_random_bits(folder)
