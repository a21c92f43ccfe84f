"""Read what a model does to its scores, from the softmax back to the product that made them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from inductor_rocm.compat.tape import Value, fixed_float
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.formula import PLAIN, Formula
from inductor_rocm.ops.attention.formulas.terms import NO_BIAS, TRUE, Term
from inductor_rocm.ops.attention.reading import places
from inductor_rocm.ops.attention.reading.elements import Elements, dtype_name, is_stored
from inductor_rocm.ops.attention.reading.places import Place, Unreadable
from inductor_rocm.ops.attention.reading.softmax import arguments

_MOST_STEPS = 120  # a sum has two sides to try, and so a residual stream has a great many


class Operand(NamedTuple):
    """A tensor that is no part of the formula, and the number that it counts with."""

    value: Any  # a `Value`; a factor may also be a number that is known only at run time
    place: Place
    times: float = 1.0


class Scores(NamedTuple):
    product: Value  # of the queries and the keys
    place: Place  # in that
    scale: float = 1.0
    formula: Formula = PLAIN
    masks: Sequence[Operand] = ()  # stored ones, which are added
    factors: Sequence[Operand] = ()  # of the queries; `times` is 1, or -1 for a divisor

    @property
    def is_only_scaled(self) -> bool:
        return self.formula == PLAIN and not self.masks

    def times(self, number: float) -> Scores:
        if not number or not math.isfinite(number):
            raise Unreadable
        bias = terms.apply("mul", self.formula.bias, terms.constant(number))
        return self._replace(
            scale=self.scale * number,
            formula=replace(self.formula, bias=bias, cap=self.formula.cap * abs(number)),
            masks=[each._replace(times=each.times * number) for each in self.masks],
        )

    def with_bias(self, bias: Term) -> Scores:
        return self._replace(formula=replace(self.formula, bias=bias))


class ScoreReader:
    def __init__(self, elements: Elements) -> None:
        self._elements, self._steps = elements, itertools.count()

    def read(self, value: Any, place: Place) -> Scores:
        """`place` is in the result of the op that takes `value`."""
        is_float = isinstance(value, Value) and value.dtype.is_floating_point
        if not is_float or not value.call or next(self._steps) > _MOST_STEPS:
            raise Unreadable
        name, place = value.call.name, places.broadcast(place, value.shape)
        dtype_name(value.dtype)
        if not value.passes_gradients_on or places.drops_elements(value):
            raise Unreadable
        if name in ("bmm", "mm"):
            return Scores(value, place)
        if name == "baddbmm":
            return self._with_added_product(value, place)
        if behind := places.behind_view(value, place, self._elements.number):
            return self.read(*behind)
        rule = getattr(self, f"_of_{name.lstrip('_')}", None)
        if rule is None or value.call.keywords.get("rounding_mode"):
            raise Unreadable
        return rule(value, place, *value.call.args)

    def _either(self, place: Place, a: Any, b: Any) -> tuple[Scores, Any, bool]:
        """The operand that has the scores, the other, and whether the scores come second."""
        with contextlib.suppress(Unreadable):
            return self.read(a, place), b, False
        return self.read(b, place), a, True

    def _with_added_product(self, value: Value, place: Place) -> Scores:
        assert value.call is not None
        scores = Scores(value, place)
        alpha, beta = (self._known(value.call.keywords[name], scores) for name in ("alpha", "beta"))
        if alpha is None or beta is None:
            raise Unreadable
        scores = scores.times(alpha)
        return self._plus(scores, value.call.args[0], place, beta) if beta else scores

    def _plus(self, scores: Scores, other: Any, place: Place, times: float) -> Scores:
        term = None
        with contextlib.suppress(Unreadable):
            term = self._elements.operand(other, place, torch.float32)
        formula = scores.formula
        is_first = formula.keep == TRUE or (formula.sight[1:] == (TRUE, NO_BIAS, False))
        if isinstance(other, Value) and is_first and (term is None or is_stored(term)):
            mask = Operand(other, places.broadcast(place, other.shape), times)
            return scores._replace(masks=[*scores.masks, mask])
        if term is None:
            raise Unreadable
        term = terms.apply("mul", term, terms.constant(times))
        return scores.with_bias(terms.apply("add", formula.bias, term))

    def _of_add(
        self, value: Value, place: Place, a: Any, b: Any, *alpha: Any, sign: int = 1
    ) -> Scores:
        assert value.call is not None
        if (times := fixed_float(value.call.keywords.get("alpha", (*alpha, 1)[0]))) is None:
            raise Unreadable
        times *= sign
        scores, other, is_second = self._either(place, a, b)
        if is_second:
            return self._plus(scores.times(times), other, place, 1.0)
        return self._plus(scores, other, place, times)

    def _of_sub(self, value: Value, place: Place, *args: Any) -> Scores:
        return self._of_add(value, place, *args, sign=-1)

    def _scaled(self, scores: Scores, other: Any, place: Place, power: int) -> Scores:
        number = other
        if isinstance(other, Value):
            with contextlib.suppress(Unreadable):
                term = self._elements.operand(other, place, torch.float32)
                number = term.value if term.is_constant else other
        if not isinstance(number, Value) and (known := self._known(number, scores)) is not None:
            return scores.times(known**power if known else 0.0)
        if not scores.is_only_scaled:
            raise Unreadable
        factor = Operand(other, places.broadcast(place, getattr(other, "shape", ())), power)
        return scores._replace(factors=[*scores.factors, factor])

    @staticmethod
    def _known(number: Any, scores: Scores) -> float | None:
        """The kernels are built for one head size, so a number may depend on that."""
        assert scores.product.call is not None
        operands = [each for each in scores.product.call.args if isinstance(each, Value)]
        return fixed_float(number, [operands[-2].shape[-1]])

    def _of_mul(self, value: Value, place: Place, a: Any, b: Any) -> Scores:
        return self._scaled(*self._either(place, a, b)[:2], place, 1)

    def _of_div(self, value: Value, place: Place, a: Any, b: Any) -> Scores:
        return self._scaled(self.read(a, place), b, place, -1)

    def _of_neg(self, value: Value, place: Place, x: Value) -> Scores:
        return self.read(x, place).times(-1.0)

    def _of_tanh(self, value: Value, place: Place, x: Value) -> Scores:
        scores = self.read(x, place)
        if not scores.is_only_scaled:
            raise Unreadable
        return scores._replace(formula=Formula(cap=1.0))

    def _of_to_copy(self, value: Value, place: Place, x: Value) -> Scores:
        if x.tensor.device != value.tensor.device:
            raise Unreadable
        scores = self.read(x, place)
        if value.dtype == torch.float32 or not scores.formula.sight.is_finite:
            return scores
        return scores.with_bias(terms.converted(scores.formula.bias, dtype_name(value.dtype)))

    def _of_where(self, value: Value, place: Place, condition: Value, a: Any, b: Any) -> Scores:
        scores, other, is_second = self._either(place, a, b)
        keep = self._elements.operand(condition, place, torch.bool)
        keep, formula = terms.negated(keep) if is_second else keep, scores.formula
        bias = terms.where(keep, formula.bias, self._elements.operand(other, place, value.dtype))
        formula = replace(formula, keep=terms.all_of(formula.keep, keep), bias=bias)
        return scores._replace(formula=formula)

    def _of_masked_fill(
        self, value: Value, place: Place, x: Value, mask: Value, fill: Any
    ) -> Scores:
        return self._of_where(value, place, mask, fill, x)


def dropout_rate(value: Value) -> float | None:
    """If `value` is another after dropout."""
    args = arguments(value, "native_dropout")
    return None if not args else 0.0 if args[2] is False else float(args[1])
