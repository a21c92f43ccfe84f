"""Check a match of one of Inductor's attention patterns.

Those patterns ignore every constant: the axes of a permutation or a softmax, sizes, dtypes and fill
values. So a match counts only if the pattern, traced again for the same inputs, has the same
constants, and if `scaled_dot_product_attention` reads its mask as the graph does.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor import pattern_matcher
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat import sdpa

aten = torch.ops.aten

_TAKE_AXES = (aten.permute, aten.amax, aten.sum, aten.any)  # other ops' lists are their sizes
_SEE_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


class _Known(NamedTuple):
    """A pattern, with the function and the example inputs that it was traced from."""

    search: Any
    examples: Any
    trace: Any
    scalars: Any
    pattern: Any


def known_patterns() -> list[_Known]:
    return [  # they are tuples in torch 2.11
        _Known(*(each if isinstance(each, tuple) else vars(each).values()))
        for each in pattern_matcher._known_precompiled_patterns
    ]


def checks() -> dict[int, Callable[[Any, Any], bool]]:
    """By the `id` of each attention pattern, a check of the matcher's entry and of a match."""
    attention = (known for known in known_patterns() if known.search.__name__.startswith("_sfdp"))
    return {id(known.pattern): functools.partial(_accept, known) for known in attention}


def _accept(known: _Known, entry: Any, match: Any) -> bool:
    """Inductor's own check also traces the replacement, which leaves it in `match`."""
    ops = {node.target for node in match.nodes}
    zeroes_hidden_rows = aten.any.dim in ops  # as `_safe_softmax` is decomposed
    # Traced for training, a whole number would become a symbol that no guard can name.
    match.kwargs.update({k: float(v) for k, v in match.kwargs.items() if isinstance(v, int)})
    try:
        if not (
            _masks_alike(match) and _has_same_heads(known, match) and _is_the_pattern(known, match)
        ):
            return False
        plain_softmax = functools.partial(sdpa.with_plain_softmax, checks_inputs=True)
        with contextlib.nullcontext() if zeroes_hidden_rows else plain_softmax():
            if not entry.extra_check(match):
                return False
    except (RuntimeError, IndexError, ZeroDivisionError):
        return False  # the pattern or its replacement rejects the inputs
    results = tree_leaves(match.replacement_graph.graph.output_node().args)
    pairs = [pair for pair in zip(match.output_nodes(), results, strict=False) if all(pair)]
    if any(match.graph.find_nodes(op="call_function", target=op.default) for op in _SEE_STRIDES):
        strides = ({str(node.meta["val"].stride()) for node in pair} for pair in pairs)
        if any(len(each) > 1 for each in strides):
            return False
    return all(_type(old) == _type(new) for old, new in pairs)


def _has_same_heads(known: _Known, match: Any) -> bool:
    """One pattern reshapes the keys and values to the query's heads, unlike its replacement."""
    names = ("query", "key", "value")
    is_reshaped = known.search.__name__ == "_sfdp_pattern_24"
    return not is_reshaped or len({str(_type(match.kwargs[n])[2][:-2]) for n in names}) == 1


def _masks_alike(match: Any) -> bool:
    """Whether the replacement would give each score the same mask.

    It casts an added mask to the query's dtype, turns any fill value into minus infinity, and keeps
    the keys whose mask is 1 where the graph hides those whose mask is 0.
    """
    for name in ("attn_mask", "attention_mask"):
        if isinstance(mask := match.kwargs.get(name), Node):
            is_compared = any(n.target is aten.eq.Scalar and n.args[0] is mask for n in match.nodes)
            wanted = torch.bool if is_compared else match.kwargs["query"].meta["val"].dtype
            if getattr(mask.meta.get("val"), "dtype", None) != wanted:
                return False
    sums = [node for node in match.nodes if node.target is aten.add.Tensor]
    if any(_type(node)[2] != _type(node.args[0])[2] for node in sums):  # the mask is the larger
        return False
    fills = [node.args[2] for node in match.nodes if node.target is aten.where.self]
    return "causal_mask" not in match.kwargs or all(map(_is_minus_infinity, fills))


def _is_minus_infinity(node: Any) -> bool:
    return node.target is aten.full.default and node.args[1] == -math.inf


def _is_the_pattern(known: _Known, match: Any) -> bool:
    traced = _traced_again(known, match)
    exact = known.pattern.match(tree_leaves(traced.graph.output_node().args)[0])
    if not exact:
        return False
    theirs = exact.ctx.pattern_to_node
    return all(
        _constants(node) == _constants(theirs[part])
        for part, node in match.ctx.pattern_to_node.items()
        if isinstance(part, pattern_matcher.CallFunction) and node is not None
    )


def _traced_again(known: _Known, match: Any) -> torch.fx.GraphModule:
    parameters = inspect.signature(known.search).parameters
    given = [match.kwargs[name] for name in parameters if name in match.kwargs]
    values: Any = torch.fx.map_arg(given, lambda node: node.meta["val"])
    tensors = {at: value for at, value in enumerate(values) if torch.is_tensor(value)}
    # As inputs, dynamic sizes are not read from the pattern's nodes, which would gain users.
    sizes = {str(n): n for x in tensors.values() for n in x.shape if isinstance(n, torch.SymInt)}

    def search(*inputs: Any) -> Any:
        arguments = dict(enumerate(values)) | dict(zip(tensors, inputs, strict=False))
        return known.search(*arguments.values())

    with next(iter(tensors.values())).fake_mode:  # type: ignore[attr-defined]
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in tensors.values()
        ]
        for query_key_or_value in inputs[:3]:
            query_key_or_value.requires_grad_()
        return known.trace(search, [*inputs, *sizes.values()])


def _constants(node: Any) -> tuple[Any, ...]:
    """All that decides what a node computes from its input tensors, however it is spelt."""

    def constant(argument: Any) -> Any:
        if isinstance(argument, Node):
            return Node
        if node.target.overloadpacket not in _TAKE_AXES or isinstance(argument, bool):
            return list if isinstance(argument, list | tuple) else argument
        return [axis % node.args[0].meta["val"].dim() for axis in tree_leaves(argument)]

    settings = {name: node.kwargs[name] for name in ("alpha", "dtype") if name in node.kwargs}
    return node.target, _type(node), [*map(constant, node.args)], settings


def _type(node: Any) -> tuple[Any, ...]:
    value = node.meta["val"]
    return value.dtype, value.device, [*map(str, value.shape)]  # comparing symbols would add guards
