"""Why a split fails. A reason names no node or tensor, so that the report can group equal ones."""

from dataclasses import dataclass

import onnx_ir as ir

from ..graph.nodes import Unsupported, label, operator_of

NO_RULE = "there is no rule for its operator"
IN_SUBGRAPH = "it is in a subgraph, and only the main graph is split"
NEEDS_ALL = "it needs all of a tensor that would be split"


class Misaligned(Unsupported):
    """The ranks' parts would cut through a head or a block of scales. Other parts may not."""


def require_aligned(condition: object, reason: str) -> None:
    if not condition:
        raise Misaligned(reason)


@dataclass
class Stopped(Unsupported):
    """The split failed at this node, after `progress` nodes had been passed."""

    node: ir.Node
    reason: str
    progress: int = 0
    # Whether another way to share the axis among the ranks might get past the node.
    may_vary: bool = False

    def __str__(self) -> str:
        return f"the {operator_of(self.node)} {label(self.node)} stopped it: {self.reason}"


def stopped_at(node: ir.Node, error: Unsupported) -> Stopped:
    """The error, with this node as its place unless it has one."""
    if isinstance(error, Stopped):
        return error
    return Stopped(node, str(error), may_vary=isinstance(error, Misaligned))
