"""Inductor drops a copy even if its source is overwritten before the copy is read.

So `old = x.clone(); x.add_(1); y.copy_(old)` would give `y` the new values.

It also replaces `x * 1` and `x + 0` with `x` itself, so a write to either shows in both.
We make them copies, which a later pass of Inductor's drops wherever nobody can tell.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node

from inductor_rocm.compat.inductor_fixes.scope import corrects

aten = torch.ops.aten

# The operand that changes nothing, and the positions that it may have.
_NEUTRAL = {
    aten.add.Tensor: (0, (1, 0)),
    aten.sub.Tensor: (0, (1,)),
    aten.mul.Tensor: (1, (1, 0)),
    aten.div.Tensor: (1, (1,)),
}


@corrects(post_grad, "remove_noop_ops")
def _keeping_needed_copies(stock: Callable[[Graph], None], graph: Graph) -> None:
    """Inductor knows a copy by its op, so the needed ones have another for the while."""
    needed = {node: node.target for node in _needed_copies(graph)}
    for node in needed:
        node.target = aten.lift_fresh_copy.default
    stock(graph)
    for node, target in needed.items():
        node.target = target


def _needed_copies(graph: Graph) -> Iterator[Node]:
    places = {node: place for place, node in enumerate(graph.nodes)}
    writes = reversed(graph.find_nodes(op="call_function", target=aten.copy_.default))
    first_write = {get_node_storage(node.args[0]): places[node] for node in writes}
    last_read: dict[Node, float] = {}  # also through its views, and its copies that may be dropped
    for node in reversed(graph.nodes):
        storage, last_read[node] = get_node_storage(node), 0
        for user in node.users:
            is_alias = user.target in post_grad.noop_registry or get_node_storage(user) == storage
            # An explicit offset counts from the start of the storage, wherever the source lies.
            sees_storage = user.target is aten.as_strided.default and len(user.args) > 3
            read = math.inf if sees_storage else max(places[user], is_alias and last_read[user])
            last_read[node] = max(last_read[node], read)
        sources = {get_node_storage(each) for each in node.all_input_nodes} - {None}
        if node.target in post_grad.noop_registry and storage not in sources:
            written = min(
                (first_write.get(each, len(places)) for each in sources), default=math.inf
            )
            if written < last_read[node]:
                yield node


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
