"""Keep Inductor's pattern matcher from rewriting a graph into another computation."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._inductor import config, pattern_matcher

from inductor_rocm.compat import graphs
from inductor_rocm.compat.inductor_fixes import attention_patterns
from inductor_rocm.compat.inductor_fixes.scope import corrects

aten = torch.ops.aten

_PADDING = ("mm_pattern", "bmm_pattern", "addmm_pattern")
# A pattern ignores any keyword that it does not name, which is right only for these values.
_DEFAULTS = {"alpha": 1, "beta": 1, "value": 1, "rounding_mode": None}


def _is_scaled_softmax(inp: Any, dim: Any, keepdim: bool, **_: Any) -> bool:
    """It subtracts the maximum before scaling, which would wrap an integer around."""
    is_float = torch.is_tensor(value := graphs.traced_value(inp)) and value.is_floating_point()
    return is_float and keepdim and dim not in ([], ())


def _survives_float32(dtype: torch.dtype, background_val: Any, val: Any, **_: Any) -> bool:
    """It chooses between the two numbers in float32, unless both are whole."""
    are_whole = isinstance(background_val, int) and isinstance(val, int)
    return are_whole or (dtype.is_floating_point and dtype.itemsize <= 4)


# By the name of a pattern's handler, what it needs of a match's arguments.
_CONDITIONS: Mapping[str, Callable[..., bool]] = {
    "mul_softmax_pattern": _is_scaled_softmax,
    "div_softmax_pattern": _is_scaled_softmax,
    "scatter_upon_const_tensor": _survives_float32,
    "pointless_cumsum_replacement": lambda shape, **_: bool(shape),
    "woq_int8": lambda **_: False,  # it loses the scales' shape; our GEMM reads those weights
}


@corrects(pattern_matcher.PatternMatcherPass, "apply")
def _apply_vetted(stock: Callable[..., int], matcher: Any, graph: Any) -> int:
    """Apply a copy of the pass, in which each pattern also has our checks."""
    attention = attention_patterns.checks()

    def accept(entry: Any, match: Any) -> bool:
        condition = _CONDITIONS.get(getattr(getattr(entry, "handler", None), "__name__", ""))
        if _drops_a_keyword(match) or (condition and not condition(**match.kwargs)):
            return False
        check = attention.get(id(entry.pattern))
        return check(entry, match) if check else entry.extra_check(match)

    matcher, idle = copy.copy(matcher), _idle_patterns(getattr(graph, "graph", graph), attention)
    tables, matcher.patterns = matcher.patterns, collections.defaultdict(list)
    for root, entries in tables.items():
        matcher.patterns[root] = [
            dataclasses.replace(each, extra_check=functools.partial(accept, each))
            for each in entries
            if id(each.pattern) not in idle
        ]
    return stock(matcher, graph)


def _idle_patterns(graph: torch.fx.Graph, attention: Iterable[int]) -> set[int]:
    """The `id` of each that cannot apply. Trying them took 6% of a Llama's compile."""

    def calls(op: Any) -> list[torch.fx.Node]:
        return graph.find_nodes(op="call_function", target=op, sort=False)

    terms = (user for node in calls(aten.exp.default) for user in node.users)
    has_softmax = any(each.target is aten.div.Tensor for each in terms)
    idle = set[int](() if has_softmax and calls(aten.bmm.default) else attention)
    known = () if config.shape_padding else attention_patterns.known_patterns()
    return idle | {id(x.pattern) for x in known if x.search.__name__.startswith(_PADDING)}


def _drops_a_keyword(match: Any) -> bool:
    return any(
        name not in part.kwargs and node.kwargs.get(name, default) != default
        for part, node in match.ctx.pattern_to_node.items()
        if isinstance(part, pattern_matcher.CallFunction) and isinstance(node, torch.fx.Node)
        for name, default in _DEFAULTS.items()
    )
