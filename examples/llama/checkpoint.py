"""Reads a Llama checkpoint of Hugging Face, and cuts out one rank's weights."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open


def locate(model: str) -> Path:
    """A folder, or a name on the Hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


class Shard:
    """One rank's weights: whole key-value heads with their query heads, and a part of the MLP and
    of the vocabulary. Ranks may have different numbers of heads and of MLP columns."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        if (
            config["model_type"] != "llama"
            or config.get("attention_bias")
            or config.get("mlp_bias")
        ):
            raise ValueError(f"{folder} does not hold a Llama without biases")
        self.rank, self.ranks = rank, ranks
        self.hidden, self.layers = config["hidden_size"], config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        self.head_size = config.get("head_dim") or self.hidden // heads
        kv_heads = config.get("num_key_value_heads", heads)
        # With more ranks than key-value heads, several ranks have a copy of each.
        groups = max(kv_heads, ranks)
        if groups % kv_heads or heads % groups:
            raise ValueError(
                f"{heads} heads and {kv_heads} key-value heads do not fit {ranks} ranks"
            )
        own = self._part(groups)
        self.kv_heads, self.queries_per_head = len(own), heads // groups
        self._queries = np.arange(heads * self.head_size).reshape(groups, -1)[own].ravel()
        self._keys = (
            np.arange(kv_heads * self.head_size)
            .reshape(kv_heads, -1)[own * kv_heads // groups]
            .ravel()
        )
        self._neurons = self._part(config["intermediate_size"])
        files: list[Any] = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
        self._files = {name: file for file in files for name in file.keys()}

    def _part(self, count: int) -> Any:
        return np.array_split(np.arange(count), self.ranks)[self.rank]

    def whole(self, name: str) -> Any:
        return self._files[f"{name}.weight"].get_tensor(f"{name}.weight")

    def projection(self, layer: int, name: str) -> Any:
        """Transposed, for `x @ weight`. `o` and `down` are row-parallel, and the rest by column."""
        block = "self_attn" if len(name) == 1 else "mlp"
        weight = self.whole(f"model.layers.{layer}.{block}.{name}_proj").T
        own = {"q": self._queries, "o": self._queries, "k": self._keys, "v": self._keys}
        return weight.take(own.get(name, self._neurons), axis=0 if name in ("o", "down") else 1)

    def head(self) -> Any:
        """This rank's columns of the LM head, padded since an all-gather needs equal shards."""
        weight = self.whole("lm_head" if "lm_head.weight" in self._files else "model.embed_tokens")
        weight = np.pad(weight, [(0, -len(weight) % self.ranks), (0, 0)])
        return np.split(weight, self.ranks)[self.rank].T

    def rotary_angles(self, positions: int) -> Any:
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        base = rope.get("rope_theta") or self.config.get("rope_theta", 10000)
        speeds = base ** -np.linspace(0, 1, self.head_size // 2, endpoint=False)
        if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
            turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            speeds *= np.interp(turns, band, (1 / rope["factor"], 1))
        elif kind != "default":
            raise ValueError(f"this example lacks the rotary scaling {kind}")
        return np.outer(np.arange(positions), np.tile(speeds, 2))
