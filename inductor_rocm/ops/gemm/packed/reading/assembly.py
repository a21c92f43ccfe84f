"""Join the cases that a walk found into one recipe, if one expression covers them all."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from inductor_rocm.ops.gemm.packed.layouts import fit
from inductor_rocm.ops.gemm.packed.reading import values
from inductor_rocm.ops.gemm.packed.reading.closed_forms import Unsigned, spelt_out
from inductor_rocm.ops.gemm.packed.reading.indices import Index, Region, Unreadable
from inductor_rocm.ops.gemm.packed.reading.values import Formula, Known, Table, Value, Word
from inductor_rocm.ops.gemm.packed.recipe import (
    Apply,
    Code,
    Constant,
    Expr,
    Field,
    Position,
    Recipe,
)

_MOST_PARTS = 2000
_UNLIKE = "its weights are not all computed in the same way"


class Assembly:
    """Each method takes a list with one entry for each region. The regions cover the matrix."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._k, self._n = map(len, regions[0])
        self._frame = Recipe(self._k, self._n, Position(0), ())
        self._numbers: dict[Hashable, int] = {}
        self._spelt: dict[Value, Value] = {}
        self._exprs: dict[tuple[Value, ...], Expr] = {}
        self._positions: dict[Hashable, Position] = {}
        self._parts = 0
        self.tensors: list[Any] = []  # nodes and constant tables, in the order of their numbers

    def expr(self, cases: Sequence[Value]) -> Expr:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Unreadable("it takes too many ops")
        first, *_ = spelt = [*map(self._spelt_out, cases)]
        _require_alike([(type(value), value.dtype) for value in spelt])
        if isinstance(first, Formula):
            _require_alike([value.op for value in spelt])
            args = zip(*(value.args for value in spelt), strict=True)
            return Apply(first.op, tuple(map(self.expr, args)), first.dtype)
        if isinstance(first, Table):
            _require_alike([values.raw(value.values).item() for value in spelt])
            return Constant(values.number_of(first), first.dtype)
        if isinstance(first, Known):
            position = self._position([value.index for value in spelt], [0] * len(spelt))
            return (
                position
                if first.dtype == position.dtype
                else Apply("cast", (position,), first.dtype)
            )
        _require_alike([[bit.is_flipped for bit in value.bits] for value in spelt])
        bits = [*map(self._bit, zip(*(value.bits for value in spelt), strict=True))]
        flipped = sum(bit.is_flipped << at for at, bit in enumerate(first.bits))
        return Code(self._fields(bits), (flipped + 2**63) % 2**64 - 2**63)

    def _spelt_out(self, value: Value) -> Any:
        if not isinstance(value, Word | Table) or isinstance(value, Unsigned):
            return value
        if value not in self._spelt:
            self._spelt[value] = spelt_out(value)
        return self._spelt[value]

    def _bit(self, cases: Sequence[values.Bit]) -> Field:
        indices = [bit.place.bits for bit in cases]
        _require_alike([self._number(bit.place.tensor) for bit in cases])
        _require_alike([[*index.terms.values()] for index in indices])
        moves = []
        for terms in zip(*(index.terms for index in indices), strict=True):
            if (key := tuple(term.value for term in terms)) not in self._exprs:
                self._exprs[key] = self.expr(key)
            moves.append((self._exprs[key], indices[0].terms[terms[0]] // 8))
        position = self._position(indices, [bit.offset for bit in cases])
        return Field(self._number(cases[0].place.tensor), 1, position, tuple(moves))

    def _number(self, tensor: Any) -> int:
        is_table = torch.is_tensor(tensor)
        key = (tensor.dtype, values.raw(tensor).numpy().tobytes()) if is_table else tensor
        if key not in self._numbers:
            self._numbers[key] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[key]

    def _position(self, indices: Sequence[Index], offsets: Sequence[int]) -> Position:
        """Neighbouring bits differ only by a constant, so they share the work."""
        relative = [offset - offsets[0] for offset in offsets]
        if (key := (*indices, *relative)) not in self._positions:
            self._positions[key] = self._fitted(
                [i + o for i, o in zip(indices, relative, strict=True)]
            )
        return replace(position := self._positions[key], offset=position.offset + offsets[0])

    def _fitted(self, indices: Sequence[Index]) -> Position:
        """Take the first column and the first row as the pattern, and hold every case to it."""
        down, across = np.zeros(self._k, np.int64), np.zeros(self._n, np.int64)
        cases = [
            (region, *index.within(region))
            for region, index in zip(self._regions, indices, strict=True)
        ]
        for region, k, n in cases:
            if region.n[0]:
                down[region.k] = k + n[0]
            if region.k[0]:
                across[region.n] = n + k[0]
        across -= across[0]
        for region, k, n in cases:
            by_row, by_column = k - down[region.k], n - across[region.n]
            if np.ptp(by_row) or np.ptp(by_column) or by_row[0] + by_column[0]:
                raise Unreadable(_UNLIKE)
        layouts = fit(down), fit(across)
        if layouts[0] is None or layouts[1] is None:
            raise Unreadable("its bits do not lie in a regular pattern")
        return Position(int(down[0]), layouts[0], layouts[1])

    def _fields(self, bits: Sequence[Field]) -> tuple[Field, ...]:
        """Join neighbours, as far as the rule for a `Field` allows."""

        def run(numbered: tuple[int, Field]) -> Field:
            at, bit = numbered
            return replace(bit, position=replace(bit.position, offset=bit.position.offset - at))

        fields = []
        for _, members in itertools.groupby(enumerate(bits), run):
            rest = [bit for _, bit in members]
            while rest:
                latest = max(self._frame.remainders(rest[0].position, 8))
                whole = [width for width in (64, 32, 16) if width <= len(rest) and not latest]
                width = whole[0] if whole else min(len(rest), 8 - latest)
                fields.append(replace(rest[0], width=width))
                rest = rest[width:]
        return tuple(fields)


def _require_alike(found: Sequence[object]) -> None:
    if any(each != found[0] for each in found):
        raise Unreadable(_UNLIKE)
