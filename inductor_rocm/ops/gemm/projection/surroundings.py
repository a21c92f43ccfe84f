"""What the graph does around some matmuls. This only guides choices, and changes no result."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.ops.epilogues import RESHAPES, is_elementwise

aten = torch.ops.aten

_REACH = 48  # ops, in either direction from each matmul
_PARTS = (aten.slice.Tensor, aten.select.int, operator.getitem)
_MOVES = (
    *RESHAPES,
    *_PARTS,
    aten.permute.default,
    aten.expand.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.clone.default,
)
_WAVES = (aten.cos.default, aten.sin.default)
_STORES = (aten.index_put_.default, aten.copy_.default)


def _count(node: Any) -> int:
    """The elements of its first result, or -1 if that is no tensor of a static size."""
    value = next(iter(tree_leaves(node.meta.get("val"))), None)
    return count if torch.is_tensor(value) and type(count := value.numel()) is int else -1


def _is_light(node: Node) -> bool:
    return is_elementwise(node) or node.target in _MOVES


def _behind(starts: Sequence[Node]) -> list[Node]:
    """The nodes that these are made of by elementwise ops and views, with the first others."""
    found = [*dict.fromkeys(starts)]
    for node in found:
        if _is_light(node) and len(found) < _REACH:
            found += [each for each in node.all_input_nodes if each not in found]
    return found


def is_normalised(source: Node, rows: int) -> bool:
    """Whether a matmul's input depends on a reduction along each of its rows."""
    return any(
        _count(node) == rows and [*map(_count, node.all_input_nodes)] == [_count(source)]
        for node in _behind([source])
        if not _is_light(node)
    )


class Sequel(NamedTuple):
    """The elementwise ops and views that follow."""

    kernels: int  # that they need, unless the matmuls' launch can pair its results and scatter them
    joins: Sequence[Node]  # each `cat` of the results alone
    tables: Sequence[Node]  # the sines and cosines that they read


def read_sequel(matmuls: Sequence[Node]) -> Sequel:
    origins = {node: {node} for node in matmuls}  # a part of a result is a new origin
    waiting = sorted({user for node in matmuls for user in node.users})
    pairs, stores, joins, others = False, 0, [], []
    while waiting and len(origins) < _REACH * len(matmuls):
        node = heapq.heappop(waiting)
        sources = node.all_input_nodes
        is_join = node.target is aten.cat.default and all(each in origins for each in sources)
        stores += node.target in _STORES
        if not (_is_light(node) or is_join):
            continue
        own = set().union(*(origins.get(each, ()) for each in sources))
        pairs |= len(own) > 1
        origins[node] = {node} if node.target in _PARTS else own
        joins += [node] * is_join
        others += [each for each in sources if each not in origins]
        for user in set(node.users) - {*waiting}:
            heapq.heappush(waiting, user)
    tables = [node for node in _behind(others) if node.target in _WAVES]
    return Sequel(max(pairs, stores), joins, tables)


def residual_sum(matmul: Node) -> Node | None:
    """The last of a chain of elementwise ops, if it is a sum that several ops read."""
    node = matmul
    while len(node.users) == 1:
        (user,) = node.users
        if not (is_elementwise(user) or user.target in RESHAPES) or _count(user) != _count(matmul):
            return None
        node = user
    return node if node.target is aten.add.Tensor and _count(node) > 0 else None
