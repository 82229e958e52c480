"""TensorRT's `DistCollective` node: which ones the plugin can replace."""

from onnx import AttributeProto, NodeProto, TensorProto

from .plugin_node import ELEMENT_TYPES, MAX_WORLD_SIZE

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


def obstacle(node: NodeProto, element_type: int) -> str | None:
    """Why the plugin would not do what this node does, if so."""
    for given in node.attribute:
        if given.name not in ATTRIBUTE_TYPES:
            return f"its attribute {given.name!r} is unknown"
        if given.type != ATTRIBUTE_TYPES[given.name]:
            expected = AttributeProto.AttributeType.Name(ATTRIBUTE_TYPES[given.name])
            return f"its {given.name} is not of type {expected}"
    for name, wanted in ("collective_operation", "all_reduce"), ("reduce_op", "sum"):
        found = _attribute(node, name).s.decode(errors="replace")
        if found != wanted:
            return f"its {name} is {found or 'missing'}, not {wanted}"
    if len(node.input) != 1 or len(node.output) != 1:
        return f"it has {len(node.input)} inputs and {len(node.output)} outputs, not one of each"
    # A type that cannot be inferred is left to the builder, which refuses a wrong one.
    if element_type not in (*ELEMENT_TYPES, TensorProto.UNDEFINED):
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        found = names.get(element_type, f"of type {element_type}")
        return f"its input is {found}, not float16, bfloat16 or float32"
    return _group_obstacle(node)


def world_size(node: NodeProto) -> int | None:
    """The rank count that the plugin should insist on, for a node with no obstacle."""
    return next((count for count in _rank_counts(node) if count <= MAX_WORLD_SIZE), None)


def _group_obstacle(node: NodeProto) -> str | None:
    counts, members = _rank_counts(node), list(_attribute(node, "groups").ints)
    # These may still be the first ranks of a larger job, which only world_size can catch.
    if members and sorted(members) != list(range(_attribute(node, "nb_rank").i)):
        return f"it runs on the sub-group {members}"
    if len(counts) > 1:
        return f"its nb_rank and group_size disagree ({min(counts)} and {max(counts)})"
    if members and world_size(node) != len(members):
        return f"it may run on a sub-group, {members}, of a size that the plugin cannot check"
    return None


def _rank_counts(node: NodeProto) -> set[int]:
    # Polygraphy's defaults, nb_rank 1 and group_size 0, say nothing about the count.
    least = {"nb_rank": 2, "group_size": 1}
    return {a.i for a in node.attribute if a.name in least and a.i >= least[a.name]}


def _attribute(node: NodeProto, name: str) -> AttributeProto:
    return next((a for a in node.attribute if a.name == name), AttributeProto())
