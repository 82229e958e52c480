"""A real decoder that runs whole, in float32, and the ranks' terms of its row-parallel products."""

from typing import Any

import torch
import transformers

TOKENS = 1024


def load(name: str, text: str, prompts: int) -> tuple[Any, torch.Tensor]:
    """The model, and that many prompts from the start of the text."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    if len(ids) < prompts * TOKENS:
        raise SystemExit(f"the text has {len(ids)} tokens, too few for {prompts} x {TOKENS}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.requires_grad_(False), ids[: prompts * TOKENS].view(prompts, TOKENS)


def layers_of(model: Any) -> list[Any]:
    names = "o_proj", "down_proj", "c_proj"
    return [it for name, it in model.named_modules() if name.endswith(names)]


def terms_of(layer: Any, x: torch.Tensor, ranks: int) -> list[torch.Tensor]:
    # GPT-2's `Conv1D` has a row for each input, and `Linear` one for each output.
    weight = layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight
    return [own @ rows for own, rows in zip(x.chunk(ranks, -1), weight.chunk(ranks), strict=True)]
