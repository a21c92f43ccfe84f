"""Turn Inductor's index expressions into the fuser's values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Identity, ModularIndexing

from inductor_rocm.codegen.fuser.dtypes import common_type
from inductor_rocm.codegen.fuser.ir import Graph, Op, Scalar, Unsupported, Value
from inductor_rocm.codegen.fuser.ops import Ops
from inductor_rocm.compat.ir import Expr, hint, is_multiple_of

# The rarer functions, by the name of their class: the op, and the type of its result if it has one.
_FUNCTIONS: dict[str, tuple[str, torch.dtype | None]] = {
    **{name: (op, None) for name, op in (("Min", "minimum"), ("Max", "maximum"))},
    **dict.fromkeys(("Mod", "PythonMod"), ("remainder", None)),
    **{name: (f"logical_{name.lower()}", None) for name in ("And", "Or", "Not")},
    **dict.fromkeys(("floor", "FloorToInt"), ("floor", torch.int64)),
    **dict.fromkeys(("ceiling", "CeilToInt"), ("ceil", torch.int64)),
    "Abs": ("abs", None),
    "Where": ("where", None),
    "TruncToInt": ("trunc", torch.int64),
    "RoundToInt": ("round", torch.int64),
    "ToFloat": ("identity", torch.float64),
    "TruncToFloat": ("trunc", torch.float64),
    "IntTrueDiv": ("int_truediv", None),
    "FloatTrueDiv": ("int_truediv", None),
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_LARGEST = {"+": operator.add, "-": operator.add, "*": operator.mul}


class _Digit(NamedTuple):
    """A loop variable, which is `axis // divisor % length`."""

    axis: str
    divisor: Expr
    length: Expr


class Indexer:
    """Whatever depends on sizes alone is left to the host, and passed to the kernel."""

    def __init__(self, graph: Graph, extents: dict[str, Expr], dtype: torch.dtype) -> None:
        self._graph, self._ops, self._extents, self._dtype = graph, Ops(graph), extents, dtype
        self._digits: dict[sympy.Symbol, _Digit] = {}
        self._bound: dict[sympy.Symbol, Value] = {}
        self._largest: dict[Value, int] = {}  # in magnitude, where that is known

    def axis(self, name: str) -> Value:
        value = self._graph.make(Op.AXIS, self._dtype, detail=name)
        if self._extents[name].is_Integer:
            self._largest[value] = max(int(self._extents[name]) - 1, 0)
        return value

    def split(self, axis: str, lengths: Sequence[Expr]) -> list[Expr]:
        """The variables of a nest of loops that runs over an axis, the outermost first."""
        divisors = [sympy.prod(lengths[place + 1 :]) for place in range(len(lengths))]
        return [self._symbol(_Digit(axis, *pair)) for pair in zip(divisors, lengths, strict=True)]

    def bind(self, value: Value) -> sympy.Symbol:
        """A symbol that stands for an index which was read from memory."""
        symbol = sympy.Symbol(f"tmp{len(self._bound)}", integer=True, nonnegative=True)
        self._bound[symbol] = self._graph.cast(value, self._dtype)
        return symbol

    def is_indirect(self, expr: Expr) -> bool:
        return not self._bound.keys().isdisjoint(sympy.sympify(expr).free_symbols)

    def address(self, expr: Expr) -> Value:
        """Inductor has made sure that offsets fit the kernel's index type."""
        return self._graph.cast(self._lower(self._simplified(expr), self._dtype), self._dtype)

    def number(self, expr: Expr) -> Value:
        """An expression that is used as data, and so may be of any size."""
        return self._lower(self._simplified(expr), torch.int64)

    def _symbol(self, digit: _Digit) -> Expr:
        digit = _Digit(digit.axis, *map(plain_size, digit[1:]))
        if digit.length == 1:
            return sympy.S.Zero
        known = next((symbol for symbol, other in self._digits.items() if other == digit), None)
        symbol = known or sympy.Symbol(f"x{len(self._digits)}", integer=True, nonnegative=True)
        self._digits[symbol] = digit
        return symbol

    def _simplified(self, expr: Expr) -> Expr:
        sizevars = V.graph.sizevars
        expr = sizevars.remove_precomputed_replacements(sympy.sympify(expr))
        if not isinstance(expr, sympy.Expr):
            return expr
        ranges = {symbol: digit.length for symbol, digit in self._digits.items()}
        return sizevars.simplify_with_ranges(expr, ranges)

    def _variables(self, expr: Expr) -> set[sympy.Symbol]:
        return {s for s in expr.free_symbols if s in self._digits or s in self._bound}

    def _lower(self, expr: Expr, dtype: torch.dtype) -> Value:
        """`dtype` is for the integers whose size is not known."""
        if not self._variables(expr):
            return self._uniform(expr, dtype)
        if expr in self._bound:
            return self._bound[expr]
        if expr in self._digits:
            return self._digit(self._digits[expr])
        if isinstance(expr, Identity):
            return self._lower(expr.args[0], dtype)
        if isinstance(expr, sympy.Add):
            return self._sum(expr, dtype)
        if isinstance(expr, sympy.Mul):
            size, rest = expr.as_independent(*self._variables(expr))
            factors = [self._lower(f, dtype) for f in (size, *sympy.Mul.make_args(rest)) if f != 1]
            return functools.reduce(lambda a, b: self._arithmetic(a, "*", b, dtype), factors)
        args = [self._lower(arg, dtype) for arg in expr.args]
        if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
            return self._ops(
                "pow", self._graph.cast(args[0], common_type(args[0].dtype, dtype)), args[1]
            )
        if isinstance(expr, FloorDiv | ModularIndexing):
            is_natural = all(arg.is_nonnegative for arg in expr.args)
            quotient = self._divide(args[0], "/", args[1], is_natural)
            return self._divide(quotient, "%", args[2], is_natural) if args[2:] else quotient
        return self._function(expr, args)

    def _function(self, expr: Expr, args: list[Value]) -> Value:
        if expr.is_Relational:
            return self._ops(_RELATIONS[expr.rel_op], *args)
        if type(expr).__name__ not in _FUNCTIONS:
            raise Unsupported(f"the fuser cannot index with {type(expr).__name__}")
        op, result = _FUNCTIONS[type(expr).__name__]
        if op in ("minimum", "maximum", "logical_and", "logical_or"):
            return functools.reduce(functools.partial(self._ops, op), args)
        value = self._ops(op, *args)
        return self._graph.cast(value, result or value.dtype)

    def _uniform(self, expr: Expr, dtype: torch.dtype) -> Value:
        expr = expr.replace(Identity, lambda inner: inner)
        if expr.is_Integer:
            value = self._graph.constant(expr, self._dtype if abs(expr) < 2**31 else torch.int64)
            self._largest[value] = abs(int(expr))
            return value
        if expr.is_number:
            return self._graph.constant(expr, torch.float64)
        if not isinstance(expr, sympy.Expr):  # a condition
            flag = self._graph.make(Op.SCALAR, torch.int32, detail=Scalar(f"int({pexpr(expr)})"))
            return self._graph.cast(flag, torch.bool)
        if not expr.is_integer:
            return self._graph.make(Op.SCALAR, torch.float64, detail=Scalar(pexpr(expr)))
        factor = next(power for power in (16, 8, 4, 2, 1) if is_multiple_of(expr, power))
        scalar = Scalar(pexpr(expr), hint(expr), factor, natural=bool(expr.is_nonnegative))
        return self._graph.make(Op.SCALAR, dtype, detail=scalar)

    def _digit(self, digit: _Digit) -> Value:
        divisor, length = (self._uniform(size, self._dtype) for size in digit[1:])
        value = self._divide(self.axis(digit.axis), "/", divisor, True)
        is_outermost = plain_size(digit.divisor * digit.length) == plain_size(
            self._extents[digit.axis]
        )
        return value if is_outermost else self._divide(value, "%", length, True)

    def _sum(self, expr: Expr, dtype: torch.dtype) -> Value:
        coefficients: dict[Expr, Expr] = {}
        for term in expr.args:
            size, rest = term.as_independent(*self._variables(expr), as_Add=False)
            coefficients[rest] = coefficients.get(rest, 0) + size
        self._join_neighbours(coefficients)
        terms = [size * rest for rest, size in coefficients.items()]
        # Variables come before the offset, and what is subtracted comes last.
        terms.sort(key=lambda t: (t.could_extract_minus_sign(), not self._variables(t), str(t)))

        def lower(term: Expr) -> Value:
            if isinstance(term, sympy.Add) and self._variables(term):
                raise Unsupported(f"the fuser cannot index with {expr}")
            return self._lower(term, dtype)

        total = lower(terms[0])
        for term in terms[1:]:
            sign, term = ("-", -term) if term.could_extract_minus_sign() else ("+", term)
            total = self._arithmetic(total, sign, lower(term), dtype)
        return total

    def _join_neighbours(self, coefficients: dict[Expr, Expr]) -> None:
        """Make one variable of two that are contiguous in this buffer, which saves a division."""
        for a, b in itertools.permutations([s for s in coefficients if s in self._digits], 2):
            inner, outer = self._digits[a], self._digits[b]
            end = plain_size(inner.divisor * inner.length)
            adjoin = inner.axis == outer.axis and end == outer.divisor
            if adjoin and plain_size(coefficients[a] * inner.length) == plain_size(coefficients[b]):
                joined = self._symbol(inner._replace(length=inner.length * outer.length))
                coefficients[joined] = coefficients.get(joined, 0) + coefficients.pop(a)
                del coefficients[b]
                return self._join_neighbours(coefficients)
        return None

    def _arithmetic(self, a: Value, symbol: str, b: Value, unknown: torch.dtype) -> Value:
        largest = None
        if a in self._largest and b in self._largest:
            largest = _LARGEST[symbol](self._largest[a], self._largest[b])
        least = unknown if largest is None else torch.int32 if largest < 2**31 else torch.int64
        return self._make(Op.INFIX, symbol, a, b, least, largest)

    def _divide(self, a: Value, symbol: str, b: Value, is_natural: bool) -> Value:
        if symbol == "/" and b.is_constant and b.detail == 1:
            return a
        if a.dtype.is_floating_point or b.dtype.is_floating_point:
            raise Unsupported("the fuser cannot index with a floor division of floats")
        largest = self._largest.get(b if symbol == "%" else a)
        if symbol == "/" and largest is not None and b.is_constant:
            largest = -(-largest // max(abs(b.detail), 1))
        if is_natural:
            return self._make(Op.INFIX, symbol, a, b, torch.int32, largest)
        function = "floor_div" if symbol == "/" else "floor_mod"
        return self._make(Op.CALL, function, a, b, torch.int32, largest)

    def _make(
        self, op: Op, detail: str, a: Value, b: Value, least: torch.dtype, largest: int | None
    ) -> Value:
        dtype = common_type(a.dtype, b.dtype, least)
        args = (self._graph.cast(operand, dtype) for operand in (a, b))
        value = self._graph.make(op, dtype, *args, detail=detail)
        if largest is not None:
            self._largest[value] = largest
        return value


def plain_size(expr: Any) -> Expr:
    """One spelling for sizes that are equal."""
    sizevars = V.graph.sizevars
    return sizevars.simplify(sizevars.remove_precomputed_replacements(sympy.sympify(expr)))


def in_python(size: Expr) -> str:
    return pexpr(plain_size(size))
