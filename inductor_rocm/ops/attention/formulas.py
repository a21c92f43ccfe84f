"""Integer and boolean tensors as formulas of an element's position, which hold at any size.

Truth is 1 and falsehood 0, so "and" is a product. What is not understood is an unknown function of
the axes that it may vary along.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import graphs, replay

aten = torch.ops.aten

Formula = Any  # a sympy expression
_EXACT = (torch.bool, torch.int64)  # others round, or overflow at sizes that occur
_MOST_OPS = 40  # in one formula; each step might double it
_ZERO, _ONE = sympy.Integer(0), sympy.Integer(1)


def position(axis: int) -> Formula:
    """The index along an axis. It is counted from the last, -1, so broadcasting changes nothing."""
    return sympy.Symbol(f"position{axis}", integer=True, nonnegative=True)


class NotPositive(sympy.Function):
    is_integer = is_nonnegative = True

    @classmethod
    def eval(cls, number: Formula) -> Formula | None:
        return _ONE if number.is_nonpositive else _ZERO if number.is_positive else None


def _not(truth: Formula) -> Formula:
    return NotPositive(1 - truth.args[0]) if isinstance(truth, NotPositive) else 1 - truth


def _equal(a: Formula, b: Formula) -> Formula:
    return NotPositive(a - b) * NotPositive(b - a)


def _table(rows: Mapping[str, Any]) -> dict[Any, Any]:
    return {getattr(aten, name): rule for names, rule in rows.items() for name in names.split()}


_COMPARISONS = _table(
    {
        "le": lambda a, b: NotPositive(a - b),
        "lt": lambda a, b: NotPositive(a - b + 1),
        "ge": lambda a, b: NotPositive(b - a),
        "gt": lambda a, b: NotPositive(b - a + 1),
        "eq": _equal,
        "ne": lambda a, b: _not(_equal(a, b)),
    }
)
_ARITHMETIC = _table({"add": lambda a, b: a + b, "sub": lambda a, b: a - b})
_LOGIC = _table(
    {
        "bitwise_and logical_and mul": lambda a, b: a * b,
        "bitwise_or logical_or": lambda a, b: _not(_not(a) * _not(b)),
        "bitwise_not logical_not": _not,
    }
)


class Formulas:
    """Serves one graph of Dynamo's. A tensor that is ever written in place is never understood."""

    def __init__(self, written: replay.Written) -> None:
        self._written, self._names = written, itertools.count()
        self._values: dict[Node, Any] = {}
        self._known: dict[int, tuple[torch.Tensor, Formula]] = {}

    def of(self, node: Node) -> Formula:
        sources, waiting = set(), [node]
        while waiting:
            source = waiting.pop()
            if source not in sources and source not in self._values and self._is_plain(source):
                sources.add(source)
                waiting += source.all_input_nodes
        for source in sorted(sources):
            self._replay(source)
        return self._read(self._value(node))

    def _is_plain(self, node: Node) -> bool:
        value = graphs.traced_value(node)
        is_exact = graphs.is_plain_tensor(value) and value.dtype in _EXACT
        return is_exact and replay.is_repeatable(node) and value not in self._written

    def _value(self, node: Node) -> Any:
        return self._values.get(node, graphs.traced_value(node))

    def _replay(self, node: Node) -> None:
        self._values[node], calls = replay.run(node, self._value)
        for op, args, kwargs, result in calls:
            if torch.is_tensor(result) and result.dtype in _EXACT:
                formula = sympy.sympify(self._apply(op, args, kwargs, result))
                if sympy.count_ops(formula) > _MOST_OPS:
                    formula = self._unknown([formula])
                fixed = {position(axis): _ZERO for axis in _axes(result, long=False)}
                self._known[id(result)] = result, formula.xreplace(fixed)

    def _read(self, value: Any) -> Formula:
        if not torch.is_tensor(value):
            is_whole = isinstance(value, int | torch.SymInt)
            return replay.expression(value) if is_whole else self._unknown([])
        if id(value) in self._known:
            return self._known[id(value)][1]
        return self._unknown(map(position, _axes(value)))  # anew, as it may have been written since

    def _unknown(self, parts: Iterable[Formula]) -> Formula:
        symbols = {symbol for part in parts for symbol in part.free_symbols}
        function = sympy.Function(f"unknown{next(self._names)}", integer=True)
        return function(*sorted(symbols, key=str))

    def _apply(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: torch.Tensor
    ) -> Formula:
        name = op.overloadpacket
        if torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags:
            operands = [self._read(each) for each in (*args, *kwargs.values())]
            dtypes = {_dtype(each) for each in args}
            rules = _COMPARISONS | (_LOGIC if dtypes == {torch.bool} else {})
            rules |= _ARITHMETIC if result.dtype == torch.int64 else {}
            if name is aten.clone:
                return operands[0]
            is_plain = name in rules and dtypes <= {*_EXACT} and len(args) <= 2 and not kwargs
            return rules[name](*operands) if is_plain else self._unknown(operands)
        formula = _RULES[name](self._read, result, *args) if name in _RULES else None
        return self._unknown(map(position, _axes(result))) if formula is None else formula


def _dtype(operand: Any) -> torch.dtype | None:
    if torch.is_tensor(operand):
        return operand.dtype
    if isinstance(operand, bool):
        return torch.bool
    return torch.int64 if isinstance(operand, int | torch.SymInt) else None


def _axes(tensor: torch.Tensor, *, long: bool = True) -> list[int]:
    """Those whose length may be other than 1, or else the rest."""
    sizes = zip(range(-tensor.dim(), 0), tensor.shape, strict=True)
    return [axis for axis, size in sizes if statically_known_true(size == 1) != long]


def _from_last(axis: int, tensor: torch.Tensor) -> int:
    return axis if axis < 0 else axis - tensor.dim()


def _at(formula: Formula, indices: Mapping[int, Formula]) -> Formula:
    return formula.xreplace({position(axis): index for axis, index in indices.items()})


# A rule takes a reader of operands, the op's result and its arguments. It may decline with None.
Read = Callable[[Any], Formula]


def _constant(read: Read, result: torch.Tensor, *args: Any) -> Formula | None:
    is_whole = _dtype(args[-1]) in (torch.bool, result.dtype)
    return read(args[-1]) if is_whole else None


def _arange(read: Read, result: torch.Tensor, *bounds: Any) -> Formula | None:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    is_whole = all(_dtype(bound) == torch.int64 for bound in bounds)
    return read(start) + read(step) * position(-1) if is_whole else None


def _converted(read: Read, result: torch.Tensor, x: torch.Tensor, *_: Any) -> Formula | None:
    if x.dtype not in _EXACT:
        return None
    return read(x) if x.dtype in (torch.bool, result.dtype) else _not(_equal(read(x), _ZERO))


def _reshaped(read: Read, result: torch.Tensor, x: torch.Tensor, *_: Any) -> Formula | None:
    before, after = _axes(x), _axes(result)
    if x.dtype != result.dtype or len(before) != len(after):
        return None
    moves = dict(zip(before, after, strict=True))
    kept = (x.size(old) == result.size(new) for old, new in moves.items())
    if not all(map(statically_known_true, kept)):
        return None
    return _at(read(x), {old: position(new) for old, new in moves.items()})


def _permuted(read: Read, _: torch.Tensor, x: torch.Tensor, order: Sequence[int]) -> Formula:
    moves = enumerate(order, start=-x.dim())
    return _at(read(x), {_from_last(old, x): position(new) for new, old in moves})


def _transposed(read: Read, _: torch.Tensor, x: torch.Tensor, a: int = 0, b: int = -1) -> Formula:
    a, b = _from_last(a, x), _from_last(b, x)
    return _at(read(x), {a: position(b), b: position(a)})


def _sliced(
    read: Read,
    _: torch.Tensor,
    x: torch.Tensor,
    axis: int = 0,
    start: Any = None,
    _end: Any = None,
    step: Any = 1,
) -> Formula | None:
    axis, start = _from_last(axis, x), read(0 if start is None else start)
    index = start + read(step) * position(axis)
    return _at(read(x), {axis: index}) if start.is_nonnegative else None


def _indexed(
    read: Read, _: torch.Tensor, x: torch.Tensor, indices: Sequence[Any]
) -> Formula | None:
    if len(indices) != x.dim() or any(_dtype(index) != torch.int64 for index in indices):
        return None
    at = dict(enumerate(map(read, indices), start=-x.dim()))
    return _at(read(x), at) if all(index.is_nonnegative for index in at.values()) else None


def _joined(
    read: Read, result: torch.Tensor, parts: Sequence[torch.Tensor], axis: int = 0
) -> Formula | None:
    """Only one element in front of a tensor whose formula it continues, as `torch.diff` makes."""
    axis, (head, *rest) = _from_last(axis, result), parts
    if len(rest) != 1 or any((x.dim(), x.dtype) != (result.dim(), result.dtype) for x in parts):
        return None
    whole = _at(read(rest[0]), {axis: position(axis) - 1})
    is_continued = axis not in _axes(head) and _at(whole, {axis: _ZERO}) == read(head)
    return whole if is_continued else None


def _summed(read: Read, result: torch.Tensor, x: torch.Tensor, axis: int) -> Formula | None:
    return _ZERO if x.dtype in _EXACT and read(x) == 0 else None


def _triangle(side: int, read: Read, _: torch.Tensor, x: torch.Tensor, shift: Any = 0) -> Formula:
    return read(x) * NotPositive(side * (position(-1) - position(-2) - read(shift)))


_RULES = _table(
    {
        "ones new_ones ones_like": lambda *_: _ONE,
        "zeros new_zeros zeros_like": lambda *_: _ZERO,
        "full new_full full_like scalar_tensor": _constant,
        "arange": _arange,
        "_to_copy": _converted,
        "expand": lambda read, _, x, *size: read(x),
        "alias detach squeeze unsqueeze view _unsafe_view": _reshaped,
        "permute": _permuted,
        "t transpose": _transposed,
        "slice": _sliced,
        "index": _indexed,
        "cat": _joined,
        "cumsum": _summed,
        "tril": functools.partial(_triangle, 1),
        "triu": functools.partial(_triangle, -1),
    }
)
