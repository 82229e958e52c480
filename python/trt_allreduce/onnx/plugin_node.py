"""The plugin's node, as TensorRT's parser wants it."""

from onnx import ModelProto, NodeProto, TensorProto, helper

NAMESPACE = "trt_allreduce"
STRATEGIES = ("auto", "oneshot", "twoshot", "ring", "nccl")
ELEMENT_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT)
MAX_WORLD_SIZE = 64
MAX_GROUP_BYTES = 128
# The parser narrows every integer to int32.
MAX_TAG = 2**31 - 1


def strategy_named(name: str) -> str:
    plain = name.strip().lower().replace("-", "").replace("_", "")
    if plain not in STRATEGIES:
        raise ValueError(f"unknown strategy {name!r}: use {', '.join(STRATEGIES)}")
    return plain


def checked_group(name: str) -> str:
    if not 0 < len(name.encode()) <= MAX_GROUP_BYTES or "\0" in name:
        raise ValueError(f"a group's name has 1 to {MAX_GROUP_BYTES} bytes, none of them zero")
    return name


def checked_tag(tag: int) -> int:
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"the tag {tag} is out of range: use 0 to {MAX_TAG}")
    return tag


def is_ours(node: NodeProto) -> bool:
    # The parser goes by this attribute, and ignores the domain.
    return any(a.name == "plugin_namespace" and a.s == NAMESPACE.encode() for a in node.attribute)


def tag_of(node: NodeProto) -> int:
    return next((a.i for a in node.attribute if a.name == "tag"), 0)


def become_all_reduce(node: NodeProto, **fields: str | int | None) -> None:
    """Keeps the node's name, tensors and metadata."""
    attributes = {"plugin_namespace": NAMESPACE, "plugin_version": "1", **fields}
    node.op_type, node.domain = "AllReduce", NAMESPACE
    del node.attribute[:]
    node.attribute.extend(
        helper.make_attribute(name, value)
        for name, value in attributes.items()
        if value is not None
    )


def import_domain(model: ModelProto) -> None:
    if all(opset.domain != NAMESPACE for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(NAMESPACE, 1))
