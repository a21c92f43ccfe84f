"""Routing's part in a compile. ATen's kernels for it are many, and ROCm cannot capture `topk`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from inductor_rocm.compat import graphs, joint_graph, settings
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Case, Check, in_triton, randn, sized
from inductor_rocm.ops.op import Op
from inductor_rocm.ops.routing import sorting
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.selection import Selector

aten = torch.ops.aten

_MOST_EXPERTS = 512  # Inductor sorts a row in registers up to this length
_SORTABLE = (torch.float16, torch.bfloat16, torch.float32)
_KEYS = (torch.int32, torch.int64)


class Routing(Op):
    def prepare(self, module: GraphModule, selector: Selector) -> None:
        rules = {aten.topk.default: _topk, aten.histc.default: _histc}
        for body in () if settings.leaves_ops_to_aten() else graphs.graph_modules(module):
            changes = 0
            for node in [each for each in body.graph.nodes if each.target in rules]:
                runtime = selector.runtime(_traced(node.args[0]).device)
                changes += bool(runtime and runtime.has_triton and rules[node.target](node))
            if changes:
                body.graph.eliminate_dead_code()
                body.recompile()

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        lower = functools.partial(sorting.lower, selector.runtime)
        return dict.fromkeys([aten.sort.default, aten.sort.stable], lower)

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return {"experts/routing": in_triton(_routing, "sort")}


def _traced(node: Any) -> torch.Tensor:
    return node.meta["val"]


def _arguments(node: Node, **defaults: Any) -> list[Any]:
    """Those after the first, in the order of `defaults`."""
    return [*(defaults | dict(zip(defaults, node.args[1:], strict=False)) | node.kwargs).values()]


def _topk(node: Node) -> bool:
    """The first of a stable sort. Among equal scores eager may take any, and this the lowest."""
    scores, (k, dim, largest, _) = (
        node.args[0],
        _arguments(node, k=1, dim=-1, largest=True, sorted=True),
    )
    traced = _traced(scores)
    is_last = traced.dim() > 0 and dim in (-1, traced.dim() - 1) and traced.dtype in _SORTABLE
    length = traced.shape[-1] if is_last else None
    if type(length) is not int or type(k) is not int or not 0 < k <= length <= _MOST_EXPERTS:
        return False
    ordered = joint_graph.call(node, aten.sort.stable, scores, stable=True, descending=largest)
    for user in [*node.users]:
        whole = joint_graph.call(user, operator.getitem, ordered, user.args[1])
        first = joint_graph.call(user, aten.slice.Tensor, whole, -1, 0, k)
        own = joint_graph.call(
            user, aten.clone.default, first, memory_format=torch.contiguous_format
        )
        if user.args[1] == 1:
            own.meta[sorting.VALUES] = length
        user.replace_all_uses_with(own)
    return True


def _histc(node: Node) -> bool:
    """With a bin for each integer, it counts how often each occurs."""
    source: Any = node.args[0]
    bins, least, most = _arguments(node, bins=100, min=0, max=0)
    is_cast = source.target is torch.ops.prims.convert_element_type.default
    integers = source.args[0] if is_cast and _traced(source).dtype == torch.float32 else source
    if not all(type(each) is int for each in (bins, least, most)):
        return False
    has_own_bins = (least, most) == (0, bins - 1) and 1 < bins <= _MOST_EXPERTS
    if not has_own_bins or _traced(integers).dtype not in _KEYS:
        return False

    def count(keys: torch.Tensor) -> torch.Tensor:
        values = torch.arange(bins, device=keys.device, dtype=keys.dtype)
        return (keys.flatten() == values[:, None]).sum(1, dtype=torch.int32).to(dtype)

    dtype = _traced(node).dtype
    sorting.note_values(integers, bins)
    node.replace_all_uses_with(joint_graph.inline(node, count, integers))
    return True


def _routing(runtime: Runtime) -> Case:
    def route(scores: torch.Tensor) -> list[torch.Tensor]:
        experts, order = scores.topk(4).indices.flatten().sort(stable=True)
        return [experts.float(), order.float()]

    tokens, experts = sized(runtime, (2048, 128), (150, 12))
    return Case(route, [randn(tokens, experts, dtype="fp32")], 0.0)
