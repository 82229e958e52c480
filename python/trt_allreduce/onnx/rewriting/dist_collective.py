"""TensorRT's `DistCollective` node: which ones a plugin can replace, and with which fields."""

import re
from typing import NamedTuple

import onnx_ir as ir

from ..._native.library import limits
from ..graph.nodes import Unsupported, attribute, require
from ..graph.plugins import ELEMENT_TYPES, PLUGINS, resizes

# TensorRT names its operations as the communicator does, and like the plugins uses the first axis.
_PLUGINS = {it.method: name for name, it in PLUGINS.items() if it.outputs == 1 and not it.operands}
# No plugin takes a maximum or a minimum, so such a reduce-scatter becomes an all-to-all and one of
# these ONNX operators. Polygraphy's sharder splits a model's inputs with such a node.
_LOCAL_REDUCTIONS = {("reduce_scatter", "max"): "Max", ("reduce_scatter", "min"): "Min"}
_ATTRIBUTE_TYPES = {
    "collective_operation": "STRING",
    "reduce_op": "STRING",
    "nb_rank": "INT",
    "group_size": "INT",
    "groups": "INTS",
    "root": "INT",
}


class Replacement(NamedTuple):
    plugin: str
    # The ONNX operator that must follow the plugin, if the plugin only moves the data.
    local_reduction: str | None
    world_size: int | None
    # The ranks of a sub-group, in their order. Empty for all ranks in the usual order.
    members: list[int]


def replacement_for(node: ir.Node, element_type: ir.DataType | None) -> Replacement:
    """Raises Unsupported if no plugin would do what this node does."""
    for name, given in node.attributes.items():
        require(expected := _ATTRIBUTE_TYPES.get(name), f"its attribute {name!r} is unknown")
        require(given.type.name == expected, f"its {name} is not of type {expected}")
    operation = attribute(node, "collective_operation") or "missing"
    reduction = attribute(node, "reduce_op") or "missing"
    known = ", ".join(_PLUGINS)
    require(operation in _PLUGINS, f"its collective_operation is {operation}, not one of {known}")
    local = _LOCAL_REDUCTIONS.get((operation, reduction))
    plugin = "AllToAll" if local else _PLUGINS[operation]
    sums = PLUGINS[plugin].sums
    require(reduction == "sum" or not sums, f"its reduce_op is {reduction}, not sum")
    counts = len(node.inputs), len(node.outputs)
    require(counts == (1, 1), "it has {} inputs and {} outputs, not one of each".format(*counts))
    # A type that cannot be inferred is left to the builder, which refuses a wrong one.
    if element_type:
        _require_type(element_type, sums)
    members = _subgroup(node, is_ordered=plugin != "AllReduce")
    return Replacement(plugin, local, len(members) or _world_size(node), members)


def _require_type(element_type: ir.DataType, is_summed: bool) -> None:
    name = element_type.name.lower()
    if is_summed and element_type not in ELEMENT_TYPES:
        raise Unsupported(f"its input is {name}, not float16, bfloat16 or float32")
    if re.search(r"int[24]|float[46]|string", name):
        raise Unsupported(f"its input is {name}, which is not a fixed number of bytes")
    if name in ("bool", "uint8"):
        raise Unsupported(
            f"its input is {name}, which TensorRT does not pass to a plugin: cast it to int32"
        )


def _subgroup(node: ir.Node, is_ordered: bool) -> list[int]:
    members, ranks = list(attribute(node, "groups", ())), attribute(node, "nb_rank", 0)
    count, most = len(members), limits().node_ranks
    # Ranks 0 to `nb_rank` - 1 may still be a part of a larger job. The file cannot show that, but
    # the field `world_size` makes the plugin check it.
    order = members if is_ordered else sorted(members)
    if not members or (count == ranks > 1 and order == list(range(count))):
        return []
    are_distinct = len(set(members)) == count and min(members) >= 0
    require(are_distinct, f"its groups, {members}, are not distinct ranks")
    size = attribute(node, "group_size", 0)
    require(size in (0, count), f"its group_size is not the length of its groups, {members}")
    require(count <= most, f"its sub-group has {count} ranks, and one has at most {most}")
    return members


def _world_size(node: ir.Node) -> int | None:
    """The number of ranks that the plugin should insist on, if the node states one."""
    ranks, size = attribute(node, "nb_rank", 1), attribute(node, "group_size", 0)
    most = limits().world_size
    # Polygraphy's defaults, nb_rank 1 and group_size 0, say nothing about the count.
    disagree = f"its nb_rank and group_size disagree ({min(ranks, size)} and {max(ranks, size)})"
    require(ranks <= 1 or size <= 0 or ranks == size, disagree)
    if 0 < (count := ranks if ranks > 1 else size) <= most:
        return int(count)
    if resizes(node):
        raise Unsupported(f"its nb_rank is not 2 to {most}, and the output's shape depends on it")
    return None
