"""A recipe's expression as a kernel computes it: in 32 or 64 bits, with each scale taken out."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import NamedTuple

import torch

from inductor_rocm.ops.gemm.packed.recipe import Apply, Code, Constant, Expr, Position, Recipe
from inductor_rocm.ops.gemm.packed.reference import COMPARISONS

FLOAT, INT, LONG = torch.float32, torch.int32, torch.int64
_EXACT_IN_FLOAT = 2**20  # with room to spare for the sums that such a number enters
_MONOTONIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


class Factors(NamedTuple):
    """`(number - zero) * scale + offset`, where only `number` is each weight's own."""

    number: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    offset: Expr | None = None

    @property
    def shared(self) -> list[Expr]:
        return [each for each in self[1:] if each is not None]


class Arithmetic:
    """For a matmul in `dtype`.

    Like Inductor, we do not round a weight on the way to a dtype that is no more exact. Integers
    wrap round wherever the model's could.
    """

    def __init__(self, recipe: Recipe, dtype: torch.dtype) -> None:
        self._recipe, self._dtype = recipe, dtype
        self.weight = self._widened(recipe.weight, is_exact=False)

    @property
    def factors(self) -> Factors:
        """fp32 has no wider type to hide the cancellation between the sums in."""
        return Factors(self.weight) if self._dtype == FLOAT else self._factors(self.weight)

    def bounds(self, expr: Expr) -> tuple[int, int]:
        """The least and the greatest that an integer can be."""
        found, limits = self._unwrapped_bounds(expr), _limits(expr.dtype)
        return found if _within(found, limits) else limits

    def _unwrapped_bounds(self, expr: Expr) -> tuple[int, int]:
        match expr:
            case Constant(value):
                return int(value), int(value)
            case Position():
                return self._recipe.extremes(expr)
            case Code():
                return 0, 2**expr.width - 1
        if expr.dtype == torch.bool:
            return 0, 1
        if expr.op == "cast":
            return self.bounds(expr.args[0])
        first, last = map(self.bounds, expr.args[-2:])
        if expr.op in ("mod", "index"):
            return 0, last[1] - 1
        if expr.op == "where":
            return min(first[0], last[0]), max(first[1], last[1])
        if expr.op == "and" and (tops := [high for low, high in (first, last) if low >= 0]):
            return 0, min(tops)
        if expr.op in ("or", "xor") and min(first[0], last[0]) >= 0:
            return 0, 2 ** max(first[1], last[1]).bit_length() - 1
        if expr.op not in _MONOTONIC or (expr.op in ("shl", "shr") and not _within(last, (0, 63))):
            return _limits(expr.dtype)
        corners = [_MONOTONIC[expr.op](one, other) for one in first for other in last]
        return min(corners), max(corners)

    def _widened(self, expr: Expr, is_exact: bool) -> Expr:
        match expr:
            case Constant(value, dtype) if dtype.is_floating_point:
                return Constant(value, FLOAT)
            case Constant(value, dtype):
                return expr if dtype == torch.bool else Constant(value, self._holder(expr))
            case Position():
                return _as(expr, self._holder(expr))
            case Code(fields):
                moves = ([(self._widened(i, True), step) for i, step in f.moves] for f in fields)
                moved = (replace(f, moves=tuple(own)) for f, own in zip(fields, moves, strict=True))
                return replace(expr, fields=tuple(moved))
        is_coarse = expr.dtype in (torch.half, torch.bfloat16) and _eps(expr.dtype) > _eps(
            self._dtype
        )
        is_exact = is_exact or is_coarse or expr.dtype == torch.bool or self._recipe.is_shared(expr)
        args = [self._widened(argument, is_exact) for argument in expr.args]
        if expr.op == "view":
            return _as(replace(expr, args=tuple(args)), FLOAT)
        if expr.op == "cast" and expr.dtype == torch.bool:
            return Apply("ne", (args[0], Constant(0, args[0].dtype)), torch.bool)
        if expr.op in COMPARISONS:
            common = max((argument.dtype for argument in args), key=lambda dtype: dtype.itemsize)
            return replace(expr, args=tuple(_as(argument, common) for argument in args))
        if not expr.dtype.is_floating_point:
            return self._integer(expr, args)
        result = _as(args[0], FLOAT) if expr.op == "cast" else Apply(expr.op, tuple(args), FLOAT)
        return _as(_as(result, expr.dtype), FLOAT) if is_exact else result

    def _holder(self, *exprs: Expr) -> torch.dtype:
        fits = all(_within(self._unwrapped_bounds(each), _limits(INT)) for each in exprs)
        return INT if fits else LONG

    def _integer(self, expr: Apply, args: list[Expr]) -> Expr:
        natural = LONG if expr.dtype == LONG else INT
        conditions = [args.pop(0)] if expr.op == "where" else []
        if expr.op == "cast":
            result = _as(args[0], INT) if args[0].dtype == torch.bool else args[0]
        elif expr.op in ("shl", "shr") and not _within(self.bounds(args[1]), (0, 31)):
            result = _any_shift(expr.op, _as(args[0], natural), _as(args[1], natural))
        else:
            exact = Apply(expr.op, (*conditions, *args), LONG)
            dtype = natural if natural == INT else self._holder(exact, *args)
            result = Apply(expr.op, (*conditions, *(_as(each, dtype) for each in args)), dtype)
        if _within(self.bounds(result), _limits(expr.dtype)):
            return _as(result, INT if natural == INT else result.dtype)
        return _as(_as(result, expr.dtype), natural)

    def _factors(self, expr: Expr) -> Factors:
        whole = Factors(_as(expr, FLOAT))
        if not isinstance(expr, Apply):
            return whole
        if expr.dtype != FLOAT and not all(map(self._is_small, (expr, *expr.args))):
            return whole
        if expr.op == "cast":
            return self._factors(expr.args[0]) if self._is_small(expr.args[0]) else whole
        shared = [each for each in expr.args if self._recipe.is_shared(each)]
        if expr.op not in ("add", "sub", "mul", "div") or len(shared) != 1:
            return whole
        is_first = shared[0] is expr.args[0]
        if expr.op == "div" and is_first:
            return whole
        own, term = self._factors(expr.args[is_first]), _as(shared[0], FLOAT)
        if expr.op == "sub" and is_first:
            return _plus(_times(own, "mul", Constant(-1.0, FLOAT)), "add", term)
        return (
            _times(own, expr.op, term) if expr.op in ("mul", "div") else _plus(own, expr.op, term)
        )

    def _is_small(self, expr: Expr) -> bool:
        is_integer = expr.dtype in (INT, LONG)
        return is_integer and _within(self.bounds(expr), (-_EXACT_IN_FLOAT, _EXACT_IN_FLOAT))


def _times(own: Factors, op: str, factor: Expr) -> Factors:
    scale = factor if own.scale is None and op == "mul" else _with(own.scale, op, factor, 1.0)
    return own._replace(scale=scale, offset=own.offset and _with(own.offset, op, factor, 0.0))


def _plus(own: Factors, op: str, term: Expr) -> Factors:
    name, op = ("offset", op) if own.scale else ("zero", "sub" if op == "add" else "add")
    old = getattr(own, name)
    return own._replace(
        **{name: term if old is None and op == "add" else _with(old, op, term, -0.0)}
    )


def _with(one: Expr | None, op: str, other: Expr, neutral: float) -> Expr:
    return Apply(op, (one or Constant(neutral, FLOAT), other), FLOAT)


def _any_shift(op: str, value: Expr, count: Expr) -> Expr:
    """In PyTorch, a count that is negative or too large shifts every bit out."""
    dtype = value.dtype
    last, zero = Constant(8 * dtype.itemsize - 1, dtype), Constant(0, dtype)
    low = Apply("and", (count, last), dtype)
    is_plain = Apply("eq", (low, count), torch.bool)
    if op == "shr":
        return Apply(op, (value, Apply("where", (is_plain, low, last), dtype)), dtype)
    return Apply("where", (is_plain, Apply(op, (value, low), dtype), zero), dtype)


def _as(expr: Expr, dtype: torch.dtype) -> Expr:
    return expr if expr.dtype == dtype else Apply("cast", (expr,), dtype)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _within(inner: tuple[int, int], outer: tuple[int, int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
