"""Inductor replaces `x * 1` and `x + 0` with `x` itself, so a write to either shows in both.

We make them copies, which a later pass of Inductor's drops wherever nobody can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any
from unittest import mock

import torch
from torch._inductor.fx_passes import joint_graph
from torch.fx import GraphModule, Node

from inductor_rocm.compat.inductor_fixes.scope import corrects

aten = torch.ops.aten

# The operand that changes nothing, and the positions that it may have.
_NEUTRAL = {
    aten.add.Tensor: (0, (1, 0)),
    aten.sub.Tensor: (0, (1,)),
    aten.mul.Tensor: (1, (1, 0)),
    aten.div.Tensor: (1, (1,)),
}


@corrects(joint_graph, "remove_no_ops")
def _as_copies(stock: Callable[..., None], module: GraphModule, *uniform: Container[Node]) -> None:
    """`uniform` has the tensors that are full of zeros, and then those full of ones."""
    graph = module.graph
    for op, (neutral, positions) in _NEUTRAL.items():
        for node in graph.find_nodes(op="call_function", target=op):
            for at in positions if len(node.args) == 2 and not node.kwargs else ():
                operand, other = node.args[at], node.args[1 - at]
                if (operand == neutral or operand in uniform[neutral]) and _is_copy(node, other):
                    with graph.inserting_before(node):
                        clone = graph.call_function(aten.clone.default, (other,))
                    node.replace_all_uses_with(clone, propagate_meta=True)
                    graph.erase_node(node)
                    break

    outputs = graph.find_nodes(op="output")

    def only_outputs(*, op: str, **_: Any) -> list[Node]:
        return outputs if op == "output" else []

    # It also replaces the outputs that are on the meta device.
    with mock.patch.object(graph, "find_nodes", only_outputs):
        stock(module, *uniform)


def _is_copy(node: Node, source: Any) -> bool:
    new, old = node.meta["val"], source.meta.get("val") if isinstance(source, Node) else None
    if not torch.is_tensor(old) or new.is_complex():
        return False
    if new.is_floating_point() and node.target in (aten.add.Tensor, aten.sub.Tensor):
        return False  # -0.0 + 0 is 0.0
    return len({str((x.dtype, x.device, x.shape, x.stride())) for x in (new, old)}) == 1
