"""Inductor drops a copy even if its source is overwritten before the copy is read.

So `old = x.clone(); x.add_(1); y.copy_(old)` would give `y` the new values. The backward
pass reads last of all, and by then the caller may have written to the forward pass's outputs too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, Node

from inductor_rocm.compat.inductor_fixes.scope import corrects
from inductor_rocm.compat.joint_graph import is_backward, is_forward

aten = torch.ops.aten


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
    count = len(graph.nodes)
    later = count if any(map(is_backward, graph.nodes)) else 0
    places = {node: at + later * (not is_forward(node)) for at, node in enumerate(graph.nodes)}
    writes = reversed(graph.find_nodes(op="call_function", target=aten.copy_.default))
    first_write = {get_node_storage(node.args[0]): places[node] for node in writes}
    saved = {
        get_node_storage(each)
        for node in filter(is_backward, graph.nodes)
        for each in node.all_input_nodes
        if not is_backward(each) and each.op != "placeholder"
    }
    last_read: dict[Node, float] = {}  # also through its views, and its copies that may be dropped
    returned: set[Node] = set()  # likewise
    for node in reversed(graph.nodes):
        storage, last_read[node] = get_node_storage(node), 0
        for user in node.users:
            is_alias = user.target in post_grad.noop_registry or get_node_storage(user) == storage
            # An explicit offset counts from the start of the storage, wherever the source lies.
            sees_storage = user.target is aten.as_strided.default and len(user.args) > 3
            read = math.inf if sees_storage else max(places[user], is_alias and last_read[user])
            last_read[node] = max(last_read[node], read)
            if user.op == "output" or (is_alias and user in returned):
                returned.add(node)
        sources = {get_node_storage(each) for each in node.all_input_nodes} - {None}
        if node.target in post_grad.noop_registry and storage not in sources:
            written = min((first_write.get(each, 2 * count) for each in sources), default=math.inf)
            is_exposed = node in returned and not is_backward(node) and sources & saved
            if written < last_read[node] or is_exposed:
                yield node
