"""What both comparisons need for a run of the whole model."""

from typing import Any

import numpy as np
from tqdm import tqdm

from .interpreter import Interpreter
from .runtime import Array
from .trace import is_number


def progress_bar(*runs: Interpreter) -> Any:
    """It shows only on a terminal, and once the work has taken a second."""
    total = sum(len(it.nodes()) for it in runs)
    return tqdm(desc="verifying", total=total, unit="node", leave=False, delay=1, disable=None)


def require_content(outputs: dict[str, Array]) -> None:
    """Any ranks would match outputs that are empty."""
    if outputs and not any(map(np.size, outputs.values())):
        raise ValueError("the whole model's outputs are empty, so there is nothing to compare")
    for name, array in outputs.items():
        if is_number(array) and np.isnan(array).any():
            raise ValueError(f"the whole model's {name} has NaN, so there is nothing to compare")
