"""Find the elementwise ops that follow a sibling, so that its launch can apply them.

Inductor fuses an epilogue into a template's first output only, and only after lowering the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_rocm.compat import inputs, ir
from inductor_rocm.compat.triton_templates import OwnEpilogue
from inductor_rocm.ops.epilogues import RESHAPES, is_elementwise

_MOST_OPS = 24
_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.bool)


class Followers(NamedTuple):
    """Elementwise ops on some matmuls' outputs. Only the last one's result is needed elsewhere."""

    matmuls: Sequence[Node]
    nodes: Sequence[Node]

    def lowered(self, size: Sequence[ir.Expr]) -> OwnEpilogue | None:
        """Return None if Inductor would need a kernel of its own for one of the ops."""
        traced = self.matmuls[0].meta["val"]
        matrices = [ir.placeholder(size, traced.dtype, traced.device) for _ in self.matmuls]
        values: dict[Node, Any] = {
            node: ir.reshaped(matrix, ir.as_traced(node).get_size())
            for node, matrix in zip(self.matmuls, matrices, strict=True)
        }
        for node in self.nodes:
            for source in set(node.all_input_nodes) - {*values, *self.nodes}:
                value = inputs.ready_value(source)
                values[source] = ir.in_memory(value) if ir.is_tensor(value) else value
        result = ir.lowered_lazily(self.nodes, values)
        lengths = [] if result is None else list(result.get_size())
        for axes in range(len(lengths) + 1 if lengths else 0):
            if ir.same_size([ir.product(lengths[:axes]), ir.product(lengths[axes:])], size):
                epilogue = OwnEpilogue(matrices, result, axes)
                return epilogue if epilogue.suits_a_template() else None
        return None


def find_followers(*matmuls: Node, launched_at: Node) -> Followers | None:
    """They may read other tensors, if those are ready when the current op is."""
    matmul, nodes = matmuls[0], list[Node]()
    members, count = set(matmuls), str(matmul.meta["val"].numel())
    waiting = {user for each in matmuls for user in each.users}
    while waiting and len(nodes) < _MOST_OPS:
        waiting.remove(node := min(waiting))
        value = node.meta.get("val")
        if not (is_elementwise(node) or node.target in RESHAPES):
            continue
        others = set(node.all_input_nodes) - members
        is_alike = getattr(value, "dtype", None) in _TYPES and str(value.numel()) == count  # type: ignore[union-attr]
        if not is_alike or any(inputs.ready_value(other) is None for other in others):
            return None  # a kernel for that op remains, and takes the earlier ones for nothing
        nodes.append(node)
        members.add(node)
        waiting.update(node.users)
    needed = [node for node in members if not members.issuperset(node.users)]
    if waiting or needed != nodes[-1:] or all(node.target in RESHAPES for node in nodes):
        return None
    is_apart = any(ir.placement(node) != ir.placement(matmul) for node in nodes)
    # A reduction that follows would apply the ops as it loads, and read fewer bytes.
    widens = nodes[-1].meta["val"].itemsize > matmul.meta["val"].itemsize
    is_unsafe = ir.is_written_between(launched_at, nodes[-1])
    return None if is_apart or widens or is_unsafe else Followers(matmuls, nodes)
