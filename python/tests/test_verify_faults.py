"""For each stock export in each type, the right split passes and a fault in any block fails.

This runs a sample, which `TRTAR_TEST_SEED` changes. With `TRTAR_TEST_EFFORT` above 1 it runs all.
"""

import os
import random
from itertools import product

import pytest
from support_onnx import EXPORTS, stock_export
from support_verify import FAULTS, VARIANTS, converted, damaged, nodes_before

from trt_allreduce.onnx import shard, verify

SEED = int(os.environ.get("TRTAR_TEST_SEED", 1))
RUNS_ALL = int(os.environ.get("TRTAR_TEST_EFFORT", 1)) > 1
NAMES = sorted(path.stem for path in EXPORTS.rglob("*.onnx"))
SAMPLE = zip(random.Random(SEED).sample(NAMES, len(VARIANTS)), VARIANTS, strict=True)


def unchanged(verdict):
    return [it.tag for it in verdict.blocks if it.error is not None and it.error < 1e-5]


def check(folder, name, variant, every_fault):
    """Returns how many faults it tried. Without `every_fault`, that is one of each kind."""
    chance = random.Random(f"{SEED} {name} {variant}")
    model = converted(stock_export(name, folder), variant)
    fusion = chance.choice([{"fuse": False}, {}, {"fuse_products": variant.endswith("16")}])
    shard(model, folder / "ranks", chance.choice([2, 2, 3]), **fusion)
    right = verify(model, folder / "ranks")
    assert right.passed and len(right.blocks) >= 2, right
    tried = []
    for fault, block in product(FAULTS, chance.sample(right.blocks, len(right.blocks))):
        if every_fault or fault not in tried:
            if damaged(folder / "ranks", folder / "damaged", block.tag, fault):
                tried.append(fault)
                verdict = verify(model, folder / "damaged")
                assert not verdict.passed, (fault, block)
                # A swap leaves a norm's sum of squares as it was, and shows in the next block.
                if fault != "swapped" or block.tag not in unchanged(verdict):
                    text = verdict.failure.replace(". ", ", ")
                    ends = [block.block]
                    # Several products may share a sum, and any of them shows that it is missing.
                    ends += nodes_before(folder / "ranks", block.tag) * (fault == "no sum")
                    names = [f"{it}," for it in ends]
                    # A sum that the whole model has no tensor for is named by its tag.
                    names += [f"tag {block.tag} is missing"] * (block.error is None)
                    assert any(it in text for it in names), (fault, block, text)
    assert set(tried) >= set(FAULTS) - {"bias twice"}
    return len(tried)


@pytest.mark.parametrize(
    ("name", "variant"), list(product(NAMES, VARIANTS) if RUNS_ALL else SAMPLE)
)
def test_the_right_split_passes_and_each_fault_is_found_in_its_block(tmp_path, name, variant):
    check(tmp_path, name, variant, RUNS_ALL)


def test_a_missing_sum_within_a_norm_is_named_by_its_tag(tmp_path):
    shard(model := stock_export("wan-dynamo-23", tmp_path), tmp_path / "ranks", 2)
    assert damaged(tmp_path / "ranks", tmp_path / "damaged", 4, "no sum")
    assert "the sum of tag 4 is missing" in verify(model, tmp_path / "damaged").failure
