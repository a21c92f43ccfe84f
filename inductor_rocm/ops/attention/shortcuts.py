"""Undo what models spell out for the sake of PyTorch's kernels: repeated heads, and whole masks.

Hugging Face's do both whenever they are compiled. This works on Dynamo's graph, since the calls
must have their last form before they are routed.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import graphs, replay, sdpa
from inductor_rocm.compat.graphs import traced_value
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.attention.formulas import Formulas, NotPositive, position

_CAUSAL = NotPositive(position(-1) - position(-2))


def take_shortcuts(module: GraphModule, target: Callable[[torch.device], Target | None]) -> None:
    """Change `module` in place."""
    calls = {
        body: body.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        for body in graphs.straight_bodies(module)
    }
    if not any(calls.values()) or replay.reshapes_in_place(module):
        return
    written = replay.Written(module)
    for body, nodes in calls.items():
        masks = _Masks(Formulas(written))
        for node in nodes:
            call = _call_of(node)
            if _is_usual(call, node) and target(traced_value(node).device):
                shorter = masks.simplify(_without_repeats(node, written))
                if shorter != call:
                    node.args, node.kwargs = tuple(shorter), {}
                    graphs.retarget(node, sdpa.attend)
        body.recompile()


def _call_of(node: Node) -> sdpa.SdpaCall:
    """Its fields are nodes, where a running call has tensors."""
    arguments: Any = node.args, node.kwargs
    return sdpa.SdpaCall(*arguments[0], **arguments[1])


def _is_usual(call: sdpa.SdpaCall, node: Node) -> bool:
    tensors = [traced_value(each) for each in call[:4] if each is not None]
    if not all(map(graphs.is_plain_tensor, tensors)) or isinstance(call.is_causal, Node):
        return False
    query, output = tensors[0], traced_value(node)
    is_4d = all(x.dim() == 4 for x in (*tensors[:3], output))
    return is_4d and _equal(query.shape[:3], output.shape[:3])


def _equal(one: Any, other: Any) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(statically_known_true(a == b) for a, b in pairs)


class _Masks:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._slices: dict[tuple[Node, tuple[int, ...]], Any] = {}  # layers share them

    def simplify(self, call: sdpa.SdpaCall) -> sdpa.SdpaCall:
        mask: Any = call.attn_mask
        if mask is None or traced_value(mask).dtype != torch.bool or call.is_causal:
            return call
        powers = sympy.Mul.make_args(self._formulas.of(mask))
        factors = {power.as_base_exp()[0] for power in powers}
        is_causal = _CAUSAL in factors
        rest, shape = sympy.Mul(*factors - {_CAUSAL}), traced_value(mask).shape
        if rest == 1:
            return call._replace(attn_mask=None, is_causal=is_causal)
        needed = rest.free_symbols | {position(-1)}
        alike = tuple(
            axis
            for axis in range(-len(shape), 0)
            if position(axis) not in needed and not statically_known_true(shape[axis] == 1)
        )
        return call._replace(
            attn_mask=self._last_along(alike, mask) if alike else mask,
            is_causal=is_causal,
            has_triangle=is_causal,
        )

    def _last_along(self, axes: tuple[int, ...], mask: Node) -> Any:
        """The last query sees every key that a causal mask lets any query see."""
        if (mask, axes) not in self._slices:
            graph, rank = mask.graph, traced_value(mask).dim()
            index = tuple(slice(-1 if axis in axes else None, None) for axis in range(-rank, 0))
            with graph.inserting_after(mask):
                self._slices[mask, axes] = graph.call_function(operator.getitem, (mask, index))
        return self._slices[mask, axes]


@dataclasses.dataclass(frozen=True)
class _Repeat:
    node: Node  # which makes the copies
    count: int
    source: Node
    spare_axis: int | None  # of the source, if it has one for the copies

    @property
    def passes_gradients_on(self) -> bool:
        """It does not if it was made under `no_grad`."""
        source, repeated = traced_value(self.source), traced_value(self.node)
        return not source.requires_grad or repeated.grad_fn is not None

    def undo(self, used: Node, written: replay.Written) -> None:
        """`used` is what attention is given: the repeat, perhaps transposed or made contiguous."""
        graph, original, source = self.node.graph, self.source, traced_value(self.source)
        steps = [used]
        while steps[-1] is not self.node:
            steps.append(steps[-1].all_input_nodes[0])
        copies = [step for step in steps if not replay.share_memory(source, traced_value(step))]
        # The first step that copied may no longer, and a later write must not show. Inductor drops
        # a needless copy.
        if copies and source in written:
            with graph.inserting_after(copies[-1]):
                copy = graph.call_method("clone", (copies[-1],))
            copies[-1].replace_all_uses_with(copy, lambda user: user is not copy)
        if self.spare_axis is not None:
            with graph.inserting_before(self.node):
                original = graph.call_method("select", (original, self.spare_axis, 0))
        self.node.replace_all_uses_with(original)
        graph.erase_node(self.node)


def _without_repeats(node: Node, written: replay.Written) -> sdpa.SdpaCall:
    call = _call_of(node)
    tensors: Any = call[:3]
    key, value = map(_find_repeat, tensors[1:])
    heads = [traced_value(each).size(1) for each in tensors]
    is_head_for_head = len(set(tensors)) == 3 and _equal(heads[:2], heads[1:])
    if not (key and value and key.count == value.count and is_head_for_head):
        return call
    if not (key.passes_gradients_on and value.passes_gradients_on):
        return call
    key.undo(tensors[1], written)
    value.undo(tensors[2], written)
    return _call_of(node)._replace(enable_gqa=True, repeats_heads=True)


def _find_repeat(node: Node) -> _Repeat | None:
    """Look for `repeat_interleave` along the heads, or its equivalent, that nothing else uses."""
    heads = 1
    while len(node.users) == 1 and _name(node) in ("contiguous", "transpose"):
        if _name(node) == "transpose":
            if len(axes := [axis % 4 for axis in node.args if isinstance(axis, int)]) != 2:
                return None
            one, other = axes
            heads = {one: other, other: one}.get(heads, heads)
        node = node.all_input_nodes[0]
    if len(node.users) != 1 or not node.args or not isinstance(source := node.args[0], Node):
        return None
    shape = traced_value(node).shape
    if _name(node) == "repeat_interleave":
        given = dict(zip(("repeats", "dim"), node.args[1:], strict=False), **node.kwargs)
        count, axis = given.get("repeats"), given.get("dim")
        is_repeat = isinstance(count, int) and count > 1 and axis in (heads, heads - 4)
        return _Repeat(node, count, source, None) if is_repeat else None  # type: ignore[arg-type]
    if _name(node) not in ("reshape", "flatten") or _name(source) != "expand":
        return None
    wide, narrow = traced_value(source).shape, traced_value(source.args[0]).shape
    if len(wide) != 5 or not isinstance(count := wide[heads + 1], int) or count < 2:
        return None
    before, after = wide[: heads + 1], wide[heads + 2 :]
    is_repeat = _equal(narrow, (*before, 1, *after)) and _equal(
        shape, (*before[:-1], before[-1] * count, *after)
    )
    return _Repeat(node, count, source.all_input_nodes[0], heads + 1) if is_repeat else None


def _name(node: Node) -> str | None:
    """The name of a tensor's method, or of the function of torch that does the same."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return (
        name if node.op == "call_function" and getattr(torch, name, None) is node.target else None
    )
