"""Recognise indices that a sort has just made. They need no kernel to check them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import sympy
import torch
from torch._inductor import ir as inductor_ir
from torch._inductor.virtualized import V

from inductor_rocm.compat import ir
from inductor_rocm.compat.ir import Expr, Node


def places_from_a_sort(indices: Node, size: Expr) -> Node | None:
    """The start of a sort's own buffer, if they are that, as after `topk` of one row of scores."""
    (count,) = indices.get_size()
    if not (ir.is_constant(count) and ir.is_constant(size)):
        return None
    at = sympy.Symbol("i", integer=True, nonnegative=True)
    try:
        with (
            V.set_ops_handler(cast(Any, _UnchangedPlaces())),
            mock.patch.object(inductor_ir.FlexibleLayout, "allow_indexing", True),
        ):
            places = indices.make_loader()([at]).value
    except _Changed:
        return None
    if not isinstance(places, _Places) or places.count > size:
        return None
    if count > places.count or any(places.index.subs(at, i) != i for i in range(count)):
        return None
    stored: Any = V.graph.get_buffer(places.buffer)
    stored.freeze_layout()  # as it was just read
    return ir.run_of(inductor_ir.TensorBox.create(stored), 0, int(count))


def _is_a_list(buffer: Any) -> bool:
    layout = buffer.layout
    is_own = type(layout) in (inductor_ir.FixedLayout, inductor_ir.FlexibleLayout)
    if not is_own or layout.offset != 0:
        return False
    return [step for size, step in zip(layout.size, layout.stride, strict=True) if size != 1] == [1]


class _Changed(Exception):
    """The indices are not just what a sort gave."""


@dataclass(frozen=True)
class _Places:
    buffer: str
    index: Expr
    count: int  # they are below it


class _UnchangedPlaces:
    """Follows a sort's indices through the casts and clamps that cannot change them."""

    def __getattr__(self, op: str) -> Any:
        raise _Changed

    def load(self, name: str, index: Expr) -> Any:
        made = getattr(V.graph.name_to_buffer.get(name), "data", None)
        if name in V.graph.mutated_buffers:
            raise _Changed
        if isinstance(made, inductor_ir.Sort) and made.output_index == 1:
            if not ir.is_constant(length := made.sort_ranges[0]):
                raise _Changed
            return _Places(name, sympy.sympify(index), ir.hint(length))
        if type(made) is not inductor_ir.Pointwise or not _is_a_list(V.graph.get_buffer(name)):
            raise _Changed
        return made.inner_fn([sympy.S.Zero if size == 1 else index for size in made.ranges]).value

    def constant(self, value: Any, dtype: torch.dtype) -> Any:
        return value

    def to_dtype(self, x: Any, dtype: torch.dtype, *_: Any, **__: Any) -> Any:
        return self._unchanged(x, dtype in (torch.int32, torch.int64))

    def maximum(self, x: Any, least: Any) -> Any:
        return self._unchanged(x, type(least) is int and least <= 0)

    def minimum(self, x: Any, most: Any) -> Any:
        return self._unchanged(
            x, isinstance(x, _Places) and type(most) is int and most >= x.count - 1
        )

    @staticmethod
    def _unchanged(x: Any, is_so: bool) -> Any:
        if not (is_so and isinstance(x, _Places)):
            raise _Changed
        return x
