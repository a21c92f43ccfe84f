"""A fused kernel as a graph of pure values, and the stores and checks that need them.

The kernel runs over `x`, and if it reduces, over `r` for each `x`. No value sees the kernel's own
stores, so any of them may be computed early, or twice.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch


class Unsupported(Exception):
    """The fuser cannot express this kernel. The message says why, and goes into the report."""


class Op(enum.Enum):
    """Each comment gives the arguments, and then the detail."""

    CONSTANT = enum.auto()  # none; the number
    SCALAR = enum.auto()  # none; the `Scalar`
    AXIS = enum.auto()  # none; "x" or "r"
    RESULT = enum.auto()  # none; 1 for the partner of the element that a template computed
    LOAD = enum.auto()  # the index and perhaps a mask; the `Buffer`
    CAST = enum.auto()  # the operand
    PREFIX = enum.auto()  # the operand; C++'s operator
    INFIX = enum.auto()  # the operands; C++'s operator
    CALL = enum.auto()  # the operands; a function in templates/hip
    SELECT = enum.auto()  # a condition and two choices
    CHECK = enum.auto()  # what must hold, and a value that is given back if it does; the message
    REDUCE = enum.auto()  # what each element adds; a state in reduce.h, such as "Sum<float>"
    FIELD = enum.auto()  # a reduction; the member of its state


@dataclass(frozen=True)
class Scalar:
    """A number that the host computes at each launch."""

    code: str  # in Python, for the generated module
    hint: int = 0  # its value when the graph was traced
    multiple_of: int = 1
    natural: bool = False  # whether it is known not to be negative


@dataclass(frozen=True)
class Buffer:
    name: str  # in the generated module
    dtype: torch.dtype
    is_aligned: bool  # to 16 bytes
    elements: int  # when the graph was traced
    is_declared: bool = False  # whether it is a template's own, and so has that name in the kernel


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: Op
    dtype: torch.dtype
    args: tuple[Value, ...]
    detail: Any
    per_element: bool  # whether it changes with `r`
    stage: int  # how many passes over `r` must come before it

    @property
    def hint(self) -> int:
        """The value of a size, which is a constant or a scalar."""
        return self.detail if self.op is Op.CONSTANT else self.detail.hint

    @property
    def is_constant(self) -> bool:
        return self.op is Op.CONSTANT

    def is_multiple_of(self, factor: int) -> bool:
        """Whether a size is known to be."""
        return (self.detail if self.is_constant else self.detail.multiple_of) % factor == 0


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    index: Value
    value: Value
    mask: Value | None
    is_atomic: bool  # an addition
    per_element: bool  # done for each `r`, and not once for each `x`

    @property
    def args(self) -> tuple[Value, ...]:
        return (self.index, self.value, *filter(None, [self.mask]))


class Graph:
    """Makes values, and each only once."""

    def __init__(self) -> None:
        self._values: dict[object, Value] = {}

    def make(self, op: Op, dtype: torch.dtype, *args: Value, detail: Any = None) -> Value:
        key = (op, dtype, args, repr(detail))  # by its text, -0.0 is not 0.0 and NaN is NaN
        if key not in self._values:
            reduces = op is Op.REDUCE
            changes = any(arg.per_element for arg in args) or (op is Op.AXIS and detail == "r")
            stage = max((arg.stage for arg in args), default=0) + reduces
            self._values[key] = Value(op, dtype, args, detail, changes and not reduces, stage)
        return self._values[key]

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
        return self.make(Op.CONSTANT, dtype, detail=kind(number))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.op is Op.CAST and _is_exact(value.args[0].dtype, value.dtype):
            value = value.args[0]
        if value.dtype is dtype:
            return value
        is_count = (
            value.is_constant and type(value.detail) is not float and 0 <= value.detail < 2**24
        )
        if is_count and dtype.itemsize >= 4:  # each of those types holds it exactly
            return self.constant(value.detail, dtype)
        return self.make(Op.CAST, dtype, value)


def _is_exact(source: torch.dtype, destination: torch.dtype) -> bool:
    widens = source.itemsize < destination.itemsize and destination.is_signed
    return widens and source.is_floating_point == destination.is_floating_point


@dataclass(frozen=True)
class Peel:
    """Each row's vectors begin not at 0 but at `r = head`, where `index` is aligned."""

    index: Value
    head: Value


@dataclass(frozen=True)
class Program:
    graph: Graph
    x_size: Value
    r_size: Value | None  # None for a pointwise kernel
    stores: list[Store]
    checks: list[Value]
    peel: Peel | None = None

    @property
    def index_dtype(self) -> torch.dtype:
        return self.x_size.dtype

    @property
    def values(self) -> list[Value]:
        stored = [arg for store in self.stores for arg in store.args]
        return in_order([*self.checks, *stored, *([self.peel.head] if self.peel else [])])

    def rewritten(self, rule: Callable[[Value], Value | None]) -> Program:
        """`rule` sees each value with its arguments rewritten, and may give one in its place."""
        new: dict[Value, Value] = {}
        for old in self.values:
            value = self.graph.make(
                old.op, old.dtype, *map(new.__getitem__, old.args), detail=old.detail
            )
            new[old] = rule(value) or value
        stores = [
            replace(s, index=new[s.index], value=new[s.value], mask=s.mask and new[s.mask])
            for s in self.stores
        ]
        peel = self.peel and Peel(new[self.peel.index], new[self.peel.head])
        return replace(self, stores=stores, checks=[new[c] for c in self.checks], peel=peel)


def in_order(
    roots: Iterable[Value], known: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """All that `roots` need, each after its arguments. The search stops at `known` values."""
    ordered: dict[Value, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:  # not by recursion, as a fused chain can be thousands of ops long
        value, is_ready = pending.pop()
        if is_ready:
            ordered[value] = None
        elif value not in ordered and not known(value):
            pending += [(value, True), *((arg, False) for arg in reversed(value.args))]
    return list(ordered)
