"""Inductor's reductions, as values. The states that they name are in templates/hip/reduce.h."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from inductor_rocm.codegen.fuser.dtypes import common_type, compute_type, cpp_type
from inductor_rocm.codegen.fuser.ir import Graph, Op, Program, Unsupported, Value, in_order
from inductor_rocm.codegen.fuser.ops import Ops

# The state for floats, for integers and for booleans.
_SIMPLE = {
    "sum": ("Sum", "WrappingSum", "Max"),
    "prod": ("Product", "WrappingProduct", "Min"),
    "max": ("Max", "Max", "Max"),
    "min": ("Min", "Min", "Min"),
    "fmax": ("MaxNumber", "Max", "Max"),
    "any": ("Max", "Max", "Max"),
    "xor_sum": ("XorSum", "XorSum", "XorSum"),
}
# The state, and those of its members that Inductor wants.
_COMPOUND = {
    "welford_reduce": ("Welford", "mean", "m2", "weight"),
    "welford_combine": ("Welford", "mean", "m2", "weight"),
    "online_softmax_reduce": ("Softmax", "max", "sum"),
    **{
        f"arg{end}{variant}": (f"Arg{end.title()}", *members)
        for end in ("max", "min")
        for variant, members in {
            "": ["index"],
            "_value": ["value"],
            "_with_value": ["value", "index"],
        }.items()
    },
}


def reduce(
    graph: Graph, kind: str, dtype: torch.dtype, inputs: Sequence[Value], position: Value
) -> list[Value]:
    """Reduce `inputs`, which are of `dtype`. `position` counts the elements."""
    dtype = torch.bool if kind == "any" else compute_type(dtype)
    if kind in _SIMPLE:
        column = 0 if dtype.is_floating_point else 2 if dtype is torch.bool else 1
        name, members = _SIMPLE[kind][column], ["value"]
    elif kind in _COMPOUND:
        name, *members = _COMPOUND[kind]
    else:
        raise Unsupported(f"the fuser has no reduction {kind!r}")
    types = [dtype] * len(inputs)
    parameters = cpp_type(dtype)
    if name.startswith("Arg"):  # Inductor gives the position itself if it has reordered the loops
        inputs, types = [*inputs, position][:2], [dtype, position.dtype]
        parameters += f", {cpp_type(position.dtype)}"
    state = graph.make(
        Op.REDUCE, dtype, *map(graph.cast, inputs, types), detail=f"{name}<{parameters}>"
    )
    return [
        graph.make(Op.FIELD, position.dtype if member == "index" else dtype, state, detail=member)
        for member in members
    ]


def reduction_type(kind: str, result: torch.dtype, source: torch.dtype) -> torch.dtype:
    """The type to accumulate in."""
    return common_type(result, source) if kind in ("sum", "prod") else source


def in_two_passes(program: Program) -> Program:
    """Replace the one-pass variance and softmax, for a row that is held in registers.

    Then a second pass costs nothing, and saves a division or an exponential for each element.
    """
    graph, ops = program.graph, Ops(program.graph)
    assert program.r_size is not None
    count = program.r_size
    stored = set(in_order(store.value for store in program.stores if not store.per_element))

    def total(kind: str, x: Value) -> Value:
        return reduce(graph, kind, x.dtype, [x], count)[0]

    def members(state: Value) -> dict[str, Value]:
        x, *others = state.args
        if state.detail.startswith("Welford") and not others:
            weight = graph.cast(count, x.dtype)
            mean = ops("truediv", total("sum", x), weight)
            m2 = total("sum", ops("square", ops("sub", x, mean)))
            return {"mean": mean, "m2": m2, "weight": weight}
        if state.detail.startswith("Softmax") and not others:
            most = total("max", x)
            scaled = total("sum", ops("exp", ops("sub", x, most)))
            if state in stored:  # perhaps for one part of a row, which must not make the whole NaN
                scaled = ops("where", ops("eq", most, -math.inf), 0, scaled)
            return {"max": most, "sum": scaled}
        return {}

    return program.rewritten(
        lambda value: members(value.args[0]).get(value.detail) if value.op is Op.FIELD else None
    )
