"""Read attention that a model writes out, as two matrix products with a softmax between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat.sdpa import SdpaCall, hint
from inductor_rocm.compat.tape import Tape, Value
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import BATCH, HEAD, KEY, QUERY, Term
from inductor_rocm.ops.attention.reading import places, sources
from inductor_rocm.ops.attention.reading.calls import Reading, fits_formulas
from inductor_rocm.ops.attention.reading.elements import Elements
from inductor_rocm.ops.attention.reading.places import Digit, Place, Unreadable
from inductor_rocm.ops.attention.reading.scores import Operand, ScoreReader, dropout_rate
from inductor_rocm.ops.attention.reading.softmax import (
    arguments,
    before_casts,
    read_softmax,
)

_STEPS = (*places.RESHAPES, *places.PERMUTATIONS, "expand", "slice", "native_dropout")

# Computes a reading, or gives None if our kernels cannot.
Attend = Callable[[Reading], torch.Tensor | None]


def replaced(node: Node, result: torch.Tensor, tape: Tape, attend: Attend) -> torch.Tensor | None:
    """If the node's result is attention, return the same from our kernels."""
    views: list[Value] = []
    product = tape.value(result)
    while args := arguments(product, *places.RESHAPES, "permute"):
        views.insert(0, product)
        product = args[0]
    for side in range(len(arguments(product, "bmm", "mm"))):
        try:
            attention = _Attention(product, side)
            if tape.other_users(attention.steps(), node):
                continue
            out = attend(attention.reading())
        except Unreadable:
            continue
        return None if out is None else attention.in_place_of(result, views, out)
    return None


class _Axes(NamedTuple):
    """The digits of the scores as the first product writes them, or the second reads them."""

    batch: Sequence[Digit]
    rows: Sequence[Digit]
    keys: Sequence[Digit]
    is_transposed: bool  # then the keys are its rows

    @classmethod
    def of(cls, place: Place, whole: Place) -> _Axes:
        """The product must have exactly one element for each of the softmax's."""
        batch, rows, keys = [[], *place][-3:]
        is_transposed = [digit.term for digit in rows] == [KEY]
        rows, keys = (keys, rows) if is_transposed else (rows, keys)
        found, wanted = (sum(places.spelled(each), ()) for each in (place, whole))
        is_permuted = len(found) == len(wanted) and set(found) == set(wanted)
        # `mm` stands for a weight that all rows share, whose gradient a GEMM computes best.
        is_shared = len(place) == 2 and len(rows) > 1
        if is_shared or not is_permuted or [digit.term for digit in keys] != [KEY]:
            raise Unreadable
        return cls(batch, rows, keys, is_transposed)

    def place(self, operand: Value, rows: Any, columns: Any, is_transposed: bool) -> Place:
        """In an operand of a product. None stands for the digit of the width."""
        pair = (columns, rows) if is_transposed else (rows, columns)
        place = [self.batch, *pair][-len(operand.shape) :]
        sized = zip(place, operand.shape, strict=True)
        place = [places.along(sources.WIDTH, size) if x is None else x for x, size in sized]
        sizes = (math.prod(digit.size for digit in digits) for digits in place)
        if (self.batch and len(place) == 2) or not all(map(places.same_size, sizes, operand.shape)):
            raise Unreadable
        return place


class _Attention:
    """`side` is the operand of the second `product` that has the weights."""

    def __init__(self, product: Value, side: int) -> None:
        assert product.call is not None
        self._product, self._side = product, side
        self._weights, self._values = product.call.args[side], product.call.args[1 - side]
        steps: list[Value] = []
        weights = before_casts(self._weights)
        while args := arguments(weights, *_STEPS):
            steps.insert(0, weights)
            weights = before_casts(args[0])
        softmax = read_softmax(weights)
        if not (softmax and all(map(hint, (*softmax.scores.shape, *self._values.shape)))):
            raise Unreadable
        self._softmax = softmax
        self._place = self._named_axes()
        self._elements = Elements(product.tensor.device)
        self._scores = ScoreReader(self._elements).read(softmax.scores, self._place)
        self._axes = _Axes.of(self._scores.place, self._place)
        self._weight_axes = _Axes.of(self._followed(weights, steps), self._place)
        rates = [rate for step in steps if (rate := dropout_rate(step))]
        if self._weight_axes.is_transposed != (side == 1) or len(rates) > 1:
            raise Unreadable
        self._dropout = sum(rates, 0.0)
        operands = [each.value for each in (*self._scores.masks, *self._scores.factors)]
        operands = [each for each in operands if isinstance(each, Value)]
        if {*operands, *self._elements.leaves, softmax.sinks} & {*self.steps()}:
            raise Unreadable  # the scores would be stored anyway

    def _named_axes(self) -> Place:
        """Tell the softmax's axes apart by what the first product does with them."""
        scores, key_axis = self._softmax.scores, self._softmax.axis
        names = [KEY if a == key_axis else terms.axis(f"x{a}") for a in range(len(scores.shape))]
        place = [*map(places.along, names, scores.shape)]
        reader = ScoreReader(Elements(scores.tensor.device))
        axes = _Axes.of(reader.read(scores, place).place, place)
        queries = sorted(axes.rows, key=lambda digit: hint(digit.size) or 0)[-1:]
        batch = [digit for digit in axes.batch if digit.term == names[0] and len(names) > 3]
        real: dict[Term, Term] = {KEY: KEY} | {digit.term: QUERY for digit in queries}
        real |= {digit.term: BATCH for digit in batch}
        heads = [digit for digit in (*axes.batch, *axes.rows) if digit.term not in real]
        self._sizes = [math.prod(x.size for x in each) for each in (batch, heads, queries)]
        if not fits_formulas(*self._sizes, scores.shape[key_axis]):
            raise Unreadable
        whole = [places.along(HEAD, self._sizes[1])]
        split = places.regrouped(whole, [digit.size for digit in heads], sources.fixed)
        real |= {digit.term: own.term for digit, (own,) in zip(heads, split, strict=True)}
        self._order = [Digit(real[x.term], x.size) for x in (*batch, *heads, *queries)]
        return [[Digit(real[digit.term], digit.size) for digit in digits] for digits in place]

    def _followed(self, weights: Value, steps: Sequence[Value]) -> Place:
        """Follow a weight from the softmax to the second product. Only a sink's may be dropped."""
        axis, offset = self._softmax.axis, self._softmax.offset
        keys = self._softmax.scores.shape[axis]
        place = places.moved(self._place, axis, KEY, weights.shape[axis])
        has_sink = not statically_known_true(weights.shape[axis] == keys)
        for step in steps:
            assert step.call is not None
            if not places.drops_elements(step):
                place = places.in_view(step, place, sources.static)
                continue
            source, axis, start, _, stride = step.call.args
            is_of_keys = has_sink and places.spelled(place)[axis] == (KEY,)
            ends = places.slice_start(start, source.shape[axis]), stride, step.shape[axis]
            if not (is_of_keys and all(map(places.same_size, ends, (offset, 1, keys)))):
                raise Unreadable
            place, has_sink = places.moved(place, axis, KEY, keys), False
        if has_sink:
            raise Unreadable
        return place

    def steps(self) -> list[Value]:
        """All values on the way from the first product to the weights."""
        first, waiting, later = self._scores.product, [self._weights], set()
        while waiting:
            value = waiting.pop()
            if value.call and value.order > first.order and value not in later:
                later.add(value)
                waiting += value.call.inputs
        steps = {first}
        for value in sorted(later, key=lambda each: each.order):
            if value.call and steps.intersection(value.call.inputs):
                steps.add(value)
        return [*steps]

    def reading(self) -> Reading:
        axes, scores, product = self._axes, self._scores, self._scores.product
        assert product.call is not None
        left, right = [each for each in product.call.args if isinstance(each, Value)][-2:]
        queries, keys = (right, left) if axes.is_transposed else (left, right)
        q_place = axes.place(queries, axes.rows, None, axes.is_transposed)
        k_place = axes.place(keys, axes.keys, None, not axes.is_transposed)
        v_place = self._weight_axes.place(self._values, axes.keys, None, self._side == 1)
        factors = None if self._product.requires_grad else self._elements
        key, value = sources.least_copied(
            sources.keys_or_values(keys, k_place, True, factors),
            sources.keys_or_values(self._values, v_place, False, factors),
        )
        q = sources.for_each_head(queries, q_place, sources.BY_QUERY, narrows=True)
        k, v = (each.tensor().expand(self._sizes[0], -1, -1, -1) for each in (key, value))
        q = q.expand(*self._sizes, k.size(3))
        # Scores that a model computes in fp32 from 16-bit operands are what our kernels compute.
        dtypes = [x.dtype for x in (q, k, self._product) if x.dtype.itemsize > 1]
        dtypes += [product.dtype] if scores.factors else []
        dtype = functools.reduce(torch.promote_types, dtypes)
        for factor in scores.factors:
            by_row = factor.value
            if isinstance(by_row, Value):  # one with no axes may be on the host
                by_row = sources.for_each_head(by_row, factor.place, sources.BY_QUERY).to(q.device)
            q = q.to(dtype) * by_row if factor.times > 0 else q.to(dtype) / by_row
        q, k, v = (x if x.dtype.itemsize == 1 else x.to(dtype) for x in (q, k, v))
        masks = [_stored_mask(each).to(q.device) for each in scores.masks]
        mask = functools.reduce(torch.add, masks) if masks else None
        is_grouped = not statically_known_true(k.size(1) == q.size(1))
        call = SdpaCall(q, k, v, mask, self._dropout, False, scores.scale, is_grouped, is_grouped)
        formula = replace(scores.formula, key_factor=key.factor, value_factor=value.factor)
        formula = replace(formula, gives_nan=self._softmax.gives_nan)
        return Reading.of(call, formula, self._elements)._replace(sinks=self._sinks())

    def _sinks(self) -> torch.Tensor | None:
        if (sinks := self._softmax.sinks) is None:
            return None
        place = places.broadcast(self._place, sinks.shape)
        by_row = sources.for_each_head(sinks, place, sources.BY_QUERY, narrows=True)
        return by_row.expand(*self._sizes, 1)

    def in_place_of(self, old: torch.Tensor, views: Sequence[Value], out: torch.Tensor) -> Any:
        """Lay `out` out as the product was, and take the same views of it."""
        names, axes = [digit.term for digit in self._order], self._weight_axes
        batch, rows = ([names.index(x.term) for x in each] for each in (axes.batch, axes.rows))
        order = [*batch, len(names), *rows] if self._side else [*batch, *rows, len(names)]
        if order != sorted(order):
            out = out.reshape(*(digit.size for digit in self._order), out.size(3)).permute(order)
        out = out.to(old.dtype).contiguous()
        for view in views:
            assert view.call is not None
            if view.call.name == "permute":
                out = out.reshape(view.call.args[0].shape).permute(view.call.args[1])
        return out.reshape(old.shape)


def _stored_mask(mask: Operand) -> torch.Tensor:
    if not mask.value.dtype.is_floating_point:
        raise Unreadable
    tensor = sources.for_each_head(mask.value, mask.place, sources.BY_SCORE)
    return tensor if mask.times == 1 else tensor * mask.times
