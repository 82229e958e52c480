"""TensorRT's `DistCollective` node: which ones a plugin can replace."""

import re

from onnx import AttributeProto, NodeProto, TensorProto

from .plugin_node import ELEMENT_TYPES, MAX_NODE_RANKS, MAX_WORLD_SIZE, PLUGINS

# TensorRT splits and joins on the first axis, as the plugins do by default.
OPERATIONS = {
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "all_to_all": "AllToAll",
}

# The ONNX operator for each reduce-scatter that becomes an all-to-all and a local reduction.
LOCAL_REDUCTIONS = {"max": "Max", "min": "Min"}

ATTRIBUTE_TYPES = {
    "collective_operation": AttributeProto.STRING,
    "reduce_op": AttributeProto.STRING,
    "nb_rank": AttributeProto.INT,
    "group_size": AttributeProto.INT,
    "groups": AttributeProto.INTS,
    "root": AttributeProto.INT,
}


def is_collective(node: NodeProto) -> bool:
    return node.op_type == "DistCollective"


def plugin_for(node: NodeProto) -> str:
    """The plugin that replaces a node with no obstacle."""
    return "AllToAll" if local_reduction(node) else OPERATIONS[_text(node, "collective_operation")]


def local_reduction(node: NodeProto) -> str | None:
    """The ONNX operator that must follow the plugin, if the plugin only moves the data."""
    if _text(node, "collective_operation") != "reduce_scatter":
        return None
    return LOCAL_REDUCTIONS.get(_text(node, "reduce_op"))


def keeps_shape(node: NodeProto) -> bool:
    """Every other operation changes the extent of the first axis."""
    return _text(node, "collective_operation") in (
        "all_reduce",
        "all_to_all",
        "broadcast",
        "reduce",
    )


def obstacle(node: NodeProto, element_type: int) -> str | None:
    """Why the plugin would not do what this node does, if so."""
    for given in node.attribute:
        if given.name not in ATTRIBUTE_TYPES:
            return f"its attribute {given.name!r} is unknown"
        if given.type != ATTRIBUTE_TYPES[given.name]:
            expected = AttributeProto.AttributeType.Name(ATTRIBUTE_TYPES[given.name])
            return f"its {given.name} is not of type {expected}"
    if (operation := _text(node, "collective_operation")) not in OPERATIONS:
        return f"its collective_operation is {operation}, not one of {', '.join(OPERATIONS)}"
    plugin = PLUGINS[plugin_for(node)]
    if plugin.sums and (reduction := _text(node, "reduce_op")) != "sum":
        return f"its reduce_op is {reduction}, not sum"
    if len(node.input) != 1 or len(node.output) != 1:
        return f"it has {len(node.input)} inputs and {len(node.output)} outputs, not one of each"
    # A type that cannot be inferred is left to the builder, which refuses a wrong one.
    names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    found = names.get(element_type, f"of type {element_type}")
    if plugin.sums and element_type not in (*ELEMENT_TYPES, TensorProto.UNDEFINED):
        return f"its input is {found}, not float16, bfloat16 or float32"
    if re.search(r"int[24]|float[46]|string", found):
        return f"its input is {found}, which is not a fixed number of bytes"
    if element_type in (TensorProto.BOOL, TensorProto.UINT8):
        return f"its input is {found}, which TensorRT does not pass to a plugin: cast it to int32"
    if not keeps_shape(node) and world_size(node) is None:
        return f"its nb_rank is not 2 to {MAX_WORLD_SIZE}, and the output's shape depends on it"
    return _group_obstacle(node)


def world_size(node: NodeProto) -> int | None:
    """The rank count that the plugin should insist on, for a node with no obstacle."""
    return len(subgroup(node)) or next(
        (it for it in _rank_counts(node) if it <= MAX_WORLD_SIZE), None
    )


def subgroup(node: NodeProto) -> list[int]:
    """The ranks that it runs on, in their order. Empty for all of them, in the usual one.

    A list of ranks 0 to `nb_rank` - 1 may still be a part of a larger job. The file cannot show
    that, but `world_size` makes the plugin check it.
    """
    members, ranks = list(_attribute(node, "groups").ints), _attribute(node, "nb_rank").i
    is_sum = _text(node, "collective_operation") == "all_reduce"
    is_whole = (
        ranks > 1
        and len(members) == ranks
        and (sorted(members) if is_sum else members) == list(range(ranks))
    )
    return [] if is_whole else members


def _group_obstacle(node: NodeProto) -> str | None:
    counts, members = _rank_counts(node), subgroup(node)
    if not members:
        return (
            f"its nb_rank and group_size disagree ({min(counts)} and {max(counts)})"
            if len(counts) > 1
            else None
        )
    if len(set(members)) < len(members) or min(members) < 0:
        return f"its groups, {members}, are not distinct ranks"
    if _attribute(node, "group_size").i not in (0, len(members)):
        return f"its group_size is not the length of its groups, {members}"
    if len(members) > MAX_NODE_RANKS:
        return f"its sub-group has {len(members)} ranks, and one has at most {MAX_NODE_RANKS}"
    return None


def _rank_counts(node: NodeProto) -> set[int]:
    # Polygraphy's defaults, nb_rank 1 and group_size 0, say nothing about the count.
    least = {"nb_rank": 2, "group_size": 1}
    return {a.i for a in node.attribute if a.name in least and a.i >= least[a.name]}


def _text(node: NodeProto, name: str) -> str:
    return _attribute(node, name).s.decode(errors="replace") or "missing"


def _attribute(node: NodeProto, name: str) -> AttributeProto:
    return next((a for a in node.attribute if a.name == name), AttributeProto())
