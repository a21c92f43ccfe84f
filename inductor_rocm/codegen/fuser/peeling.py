"""Give vectors to rows that begin anywhere, by taking a few elements off the head of each."""

from __future__ import annotations

import dataclasses

from inductor_rocm.codegen.fuser.ir import Graph, Op, Peel, Program, Value
from inductor_rocm.codegen.fuser.ops import Ops


def peeled(program: Program, index: Value, multiple: int) -> Program:
    """Begin each row's vectors where `index` is a multiple of that power of two.

    The program is unchanged unless the index is `r` plus a sum that is known before the first pass.
    """
    graph, size, dtype = program.graph, program.r_size, program.index_dtype
    assert size is not None
    start = _row_start(graph, index)
    if start is None or start.stage:
        return program
    back = graph.make(Op.PREFIX, dtype, start, detail="-")
    head = graph.make(Op.INFIX, dtype, back, graph.constant(multiple - 1, dtype), detail="&")
    if not size.is_constant:
        head = Ops(graph)("minimum", head, size)
    return dataclasses.replace(program, peel=Peel(index, head))


def _row_start(graph: Graph, index: Value) -> Value | None:
    if not index.per_element or index.op not in (Op.AXIS, Op.INFIX):
        return None
    zero = graph.constant(0, index.dtype)
    if index.op is Op.AXIS:
        return zero
    moving, fixed = (
        index.args[::-1] if index.detail == "+" and index.args[1].per_element else index.args
    )
    start = _row_start(graph, moving)
    if start is None or fixed.per_element or index.detail not in ("+", "-"):
        return None
    if start is zero and index.detail == "+":
        return fixed
    return graph.make(Op.INFIX, index.dtype, start, fixed, detail=index.detail)
