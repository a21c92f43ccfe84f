"""Drop the masks for experts that are on another GPU, where the router can name no such expert.

Some models write `y.masked_fill(ids >= experts, 0)` around each matmul, which would keep the gather
and the gate out of its launch.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_rocm.compat import joint_graph

aten = torch.ops.aten

_SAME_VALUES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.expand.default,
    aten.clone.default,
    aten.alias.default,
)


def drop_empty_masks(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        test, kept = _before_views(node.args[0]), node.args[2]
        if test.target is aten.ge.Scalar and _can_stand_for(kept, node):
            ids, least = test.args
            if type(least) is int and _bound(ids) <= least:
                node.replace_all_uses_with(kept)
                graph.erase_node(node)


def _before_views(node: Any) -> Any:
    while node.target in _SAME_VALUES:
        node = node.args[0]
    return node


def _bound(ids: Any) -> float:
    """A number that all of them are below."""
    while (ids := _before_views(ids)).target is operator.getitem:
        source, which = ids.args
        if source.target is aten.topk.default and which == 1:
            scores, axis = source.args[0].meta["val"], (*source.args, -1)[2]
            length = scores.shape[axis] if scores.dim() and not source.kwargs else None
            return length if type(length) is int else math.inf
        if source.target not in (aten.sort.default, aten.sort.stable) or which != 0:
            break
        ids = source.args[0]
    return math.inf


def _can_stand_for(kept: Any, masked: Node) -> bool:
    """Whether it is a tensor like the result, whose memory nothing else uses."""
    values = kept.meta["val"], masked.meta["val"]
    is_alike = len({(x.dtype, x.device, str(x.shape), str(x.stride())) for x in values}) == 1
    is_own = kept.op == "call_function" and not joint_graph.is_view(kept)
    return is_alike and is_own and len(kept.users) == 1
