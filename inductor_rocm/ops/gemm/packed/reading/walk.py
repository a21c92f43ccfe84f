"""Walk back from a matmul's operand, asking of each op which element of its input it uses."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.ops.gemm.packed.reading import elementwise, values, words
from inductor_rocm.ops.gemm.packed.reading.indices import (
    Index,
    Indices,
    Region,
    Term,
    Unreadable,
    dense_strides,
    flattened,
    replaced,
)
from inductor_rocm.ops.gemm.packed.reading.joining import as_index, bits_of, joined, together
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.reading.values import (
    Bit,
    Cases,
    Formula,
    Known,
    Place,
    Table,
    Value,
    Word,
    constant,
)

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_STEPS, _MOST_TERMS = 20_000, 8


class TooLong(Exception):
    """The walk has taken more steps than any real dequantisation needs."""


class Walk:
    """Where it meets an op that it cannot follow, it takes that op's result as a stored tensor."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._graph = subgraph
        self._done: dict[Hashable, Cases] = {}
        self._places: dict[Hashable, Place] = {}
        self.stops: dict[Node, str] = {}  # why each such op could not be followed

    def element(self, node: Node, at: Indices, region: Region) -> Cases:
        key = node, region.key, *(index.key for index in at)
        if key not in self._done:
            if len(self._done) > _MOST_STEPS:
                raise TooLong
            try:
                self._done[key] = self._followed(node, at, region)
            except Unreadable as reason:
                self.stops[node] = str(reason)
                self._done[key] = self._stored(node, at, region)
        return self._done[key]

    def _followed(self, node: Node, at: Indices, region: Region) -> Cases:
        if (known := self._graph.constant(node)) is not None:
            return list(self._of_constant(known, at, region))
        if node not in self._graph.ops:
            return self._stored(node, at, region)
        args, kwargs = self._graph.arguments(node)
        if (rule := _RULES.get(node.target)) and not elementwise.fills_by_a_mask(node):
            return rule(self, node, at, region, *args, **kwargs)
        sources = [*dict.fromkeys(x for x in tree_leaves((args, kwargs)) if isinstance(x, Node))]
        if not elementwise.is_elementwise(node) or not all(map(self._graph.is_tensor, sources)):
            raise Unreadable(f"it applies {node.target}")
        cases = [self._plain(self._broadcast(source, at, region)) for source in sources]
        return [
            (part, elementwise.applied(node, dict(zip(sources, operands, strict=True)), part))
            for part, operands in together(region, cases)
        ]

    def _stored(self, node: Node, at: Indices, region: Region) -> Cases:
        dtype = node.meta["val"].dtype
        width = 8 * dtype.itemsize
        bits = flattened(at, self._graph.strides(node)) * width
        place = self._places.setdefault((node, bits.key), Place(node, bits))
        live = 1 if dtype == torch.bool else width
        return [
            (region, Word(tuple(Bit(place, i) if i < live else 0 for i in range(width)), dtype))
        ]

    def _of_constant(
        self, known: Tensor, at: Indices, region: Region
    ) -> Iterator[tuple[Region, Value]]:
        entries = values.raw(known).flatten()
        if (entries == entries[0]).all():
            yield region, Table((), entries[:1].view(known.dtype))
            return
        flat = flattened(at, dense_strides(known.shape))
        tables: list[Any] = [values.as_table(term.value) for term in flat.terms]
        if not tables:
            axis, places = flat.along_one_axis(region)
            picked = entries.numpy()[places.clip(0, len(entries) - 1)].astype(np.int64)
            if known.dtype in (torch.int64, torch.int32):  # it may serve as an index
                yield region, Known(Index(**{axis: picked}), known.dtype)
                return
            for part, word in Index(**{axis: picked}).cases(region):
                yield part, Table((), torch.tensor([word]).to(entries.dtype).view(known.dtype))
            return
        bits = None if None in tables else values.joint_bits(tables, region)
        if bits is None:
            raise Unreadable("it looks up a table with more than 8 bits")
        pairs = zip(tables, flat.terms.values(), strict=True)
        offsets = sum(values.spread(table, bits) * step for table, step in pairs)
        for part, start in Index(flat.k, flat.n).cases(region):
            yield part, values.pruned(Table(bits, entries[offsets + start].view(known.dtype)))

    def _broadcast(self, node: Node, at: Indices, region: Region) -> Cases:
        shape = self._graph.shape(node)
        own = zip(shape, at[len(at) - len(shape) :], strict=True)
        return self.element(node, [Index() if size == 1 else i for size, i in own], region)

    @staticmethod
    def _plain(cases: Cases) -> Cases:
        """Give each value of a `Known` integer its own case, in which it is a constant."""
        plain: Cases = []
        for region, value in cases:
            if isinstance(value, Known):
                plain += [(r, constant(n, value.dtype)) for r, n in value.index.cases(region)]
            else:
                plain.append((region, value))
        return plain

    def _reshaped(self, flat: Index, shape: Sequence[int], region: Region) -> Indices:
        at, first = [], next((axis for axis, size in enumerate(shape) if size > 1), 0)
        for axis, size in reversed([*enumerate(shape)]):
            above = (
                Index()
                if axis <= first
                else self._divided(flat, size, math.prod(shape[:axis]), region)
            )
            at.append(flat + above * -size)
            flat = above
        return at[::-1]

    def _divided(self, index: Index, divisor: int, bound: int, region: Region) -> Index:
        if (quotient := index.quotient(divisor, region)) is not None:
            return quotient
        total: Value = Known(Index(index.k, index.n), torch.int64)
        for term, count in index.terms.items():
            part = Formula("mul", (term.value, constant(count, torch.int64)), torch.int64)
            total = Formula("add", (total, part), torch.int64)
        formula = Formula("floordiv", (total, constant(divisor, torch.int64)), torch.int64)
        return Index(terms={Term(formula, bound): 1})

    def _indices(
        self, node: Node, at: Indices, region: Region, length: int
    ) -> list[tuple[Region, Any]]:
        """Take an element of `node` as an index along an axis of that length."""
        if not values.is_integer(node.meta["val"].dtype) or node.meta["val"].itemsize < 4:
            raise Unreadable("it selects by a mask")
        return [(part, as_index(x, part, length)) for part, x in self._broadcast(node, at, region)]

    # One rule for each op that moves elements. After `region` come the op's own arguments.

    def same(self, node: Node, at: Indices, region: Region, x: Node, *_: Any, **__: Any) -> Cases:
        """A copy, a broadcast or a conversion."""
        traced, cases = node.meta["val"], self._broadcast(x, at, region)
        if traced.device != x.meta["val"].device:
            raise Unreadable("it comes from another device")
        if traced.dtype == x.meta["val"].dtype:
            return cases
        return [(part, elementwise.converted(v, traced.dtype)) for part, v in self._plain(cases)]

    def copy(self, node: Node, at: Indices, region: Region, _: Node, x: Node, *__: Any) -> Cases:
        return self.same(node, at, region, x)

    def full(self, node: Node, _: Indices, region: Region, __: Any, fill: Any, **___: Any) -> Cases:
        return [(region, constant(fill, node.meta["val"].dtype))]

    def reshape(self, node: Node, at: Indices, region: Region, x: Node, *_: Any) -> Cases:
        old, new = self._graph.shape(x), self._graph.shape(node)
        if [size for size in old if size > 1] == [size for size in new if size > 1]:
            kept = iter([index for index, size in zip(at, new, strict=True) if size > 1])
            return self.element(x, [next(kept) if size > 1 else Index() for size in old], region)
        return self.element(
            x, self._reshaped(flattened(at, dense_strides(new)), old, region), region
        )

    def permute(self, _: Node, at: Indices, region: Region, x: Node, axes: Sequence[int]) -> Cases:
        order = [axis % len(at) for axis in axes]
        return self.element(x, [at[order.index(axis)] for axis in range(len(at))], region)

    def slice(
        self, _: Node, at: Indices, region: Region, x: Node, axis: int = 0, *bounds: Any
    ) -> Cases:
        chosen = _range(self._graph.shape(x)[axis], *bounds)
        return self.element(x, replaced(at, axis, at[axis] * chosen.step + chosen.start), region)

    def select(self, _: Node, at: Indices, region: Region, x: Node, axis: int, index: int) -> Cases:
        shape = self._graph.shape(x)
        axis %= len(shape)
        return self.element(x, [*at[:axis], Index() + index % shape[axis], *at[axis:]], region)

    def piece(self, _: Node, at: Indices, region: Region, split: Node, number: int) -> Cases:
        if split.target is aten.unbind.int:
            (x, *rest), kwargs = self._graph.arguments(split)
            return self.select(
                split, at, region, x, rest[0] if rest else kwargs.get("dim", 0), number
            )
        if split.target not in (aten.split.Tensor, aten.split_with_sizes.default):
            raise Unreadable(f"it applies {split.target}")
        (x, sizes, *rest), kwargs = self._graph.arguments(split)
        axis, number = rest[0] if rest else kwargs.get("dim", 0), number % len(split.meta["val"])
        start = sizes * number if isinstance(sizes, int) else sum(sizes[:number])
        return self.element(x, replaced(at, axis, at[axis] + start), region)

    def as_strided(
        self,
        _: Node,
        at: Indices,
        region: Region,
        x: Node,
        __: Any,
        strides: Sequence[int],
        offset: Any = None,
    ) -> Cases:
        shape, flat = self._graph.shape(x), flattened(at, strides)
        is_inside = not flat.terms and sum(each.max() for each in flat.within(region)) < math.prod(
            shape
        )
        if offset is not None or not is_inside or not x.meta["val"].is_contiguous():
            raise Unreadable("it applies as_strided to more than a contiguous tensor")
        return self.element(x, self._reshaped(flat, shape, region), region)

    def pad(
        self,
        node: Node,
        at: Indices,
        region: Region,
        x: Node,
        widths: Sequence[int],
        fill: float = 0,
    ) -> Cases:
        shape, cases = self._graph.shape(x), list[Any]()
        for axis, before in zip(range(-1, -len(at) - 1, -1), widths[::2], strict=False):
            at = replaced(at, axis, at[axis] + -before)
            found = {
                bool(is_in): part
                for part, is_in in at[axis].cases(
                    region, functools.partial(np.isin, test_elements=range(shape[axis]))
                )
            }
            if False in found:
                cases.append((found[False], constant(fill, node.meta["val"].dtype)))
            if True not in found:
                return cases
            region = found[True]
        return cases + self.element(x, at, region)

    def sum(
        self,
        node: Node,
        at: Indices,
        region: Region,
        x: Node,
        axes: Sequence[int],
        keeps: bool = False,
        **_: Any,
    ) -> Cases:
        """Only of a few integers with no bit in common, as where bytes are joined into a word."""
        shape, dtype = self._graph.shape(x), node.meta["val"].dtype
        if (
            len(axes or ()) != 1
            or not shape
            or shape[axes[0]] > _MOST_TERMS
            or not values.is_integer(dtype)
        ):
            raise Unreadable(f"it applies {node.target}")
        axis = axes[0] % len(shape)
        places = ([*at[:axis], Index() + i, *at[axis + keeps :]] for i in range(shape[axis]))
        cases: Cases = []
        for part, terms in together(
            region, [self._plain(self.element(x, each, region)) for each in places]
        ):
            total: Any = values.as_word(constant(0, dtype))
            for term in terms:
                total = words.applied(
                    "add", total, Word(bits_of(elementwise.converted(term, dtype)), dtype)
                )
                if total is None:
                    raise Unreadable(f"it applies {node.target}")
            cases.append((part, total))
        return cases

    def flip(self, _: Node, at: Indices, region: Region, x: Node, axes: Sequence[int]) -> Cases:
        for axis in axes:
            at = replaced(at, axis, at[axis] * -1 + (self._graph.shape(x)[axis] - 1))
        return self.element(x, at, region)

    def repeat(self, node: Node, at: Indices, region: Region, x: Node, _: Any) -> Cases:
        shape = self._graph.shape(x)
        ends = slice(len(at) - len(shape), None)
        axes = zip(at[ends], shape, self._graph.shape(node)[ends], strict=True)
        own = [i + self._divided(i, size, full // size, region) * -size for i, size, full in axes]
        return self.element(x, own, region)

    def cat(
        self, node: Node, at: Indices, region: Region, parts: Sequence[Node], dim: int = 0
    ) -> Cases:
        parts = [part for part in parts if 0 not in self._graph.shape(part)]
        starts = [0, *itertools.accumulate(self._graph.shape(part)[dim] for part in parts)]
        cases: Cases = []
        for own, number in at[dim].cases(region, lambda i: np.searchsorted(starts, i, "right") - 1):
            cases += self.same(
                node, replaced(at, dim, at[dim] + -starts[number]), own, parts[number]
            )
        return cases

    def slice_scatter(
        self,
        node: Node,
        at: Indices,
        region: Region,
        x: Node,
        new: Node,
        axis: int = 0,
        *bounds: Any,
    ) -> Cases:
        chosen, cases = _range(self._graph.shape(x)[axis], *bounds), []
        for part, is_new in at[axis].cases(region, lambda i: np.isin(i, chosen)):
            inner = self._divided(at[axis] + -chosen.start, chosen.step, len(chosen), part)
            cases += (
                self.same(node, replaced(at, axis, inner), part, new)
                if is_new
                else self.element(x, at, part)
            )
        return cases

    def select_scatter(
        self, node: Node, at: Indices, region: Region, x: Node, new: Node, axis: int, index: int
    ) -> Cases:
        index, cases = index % self._graph.shape(x)[axis], []
        others = [each for number, each in enumerate(at) if number != axis % len(at)]
        for part, is_new in at[axis].cases(region, lambda i: i == index):
            cases += self.same(node, others, part, new) if is_new else self.element(x, at, part)
        return cases

    def index_put(
        self,
        node: Node,
        at: Indices,
        region: Region,
        x: Node,
        indices: Sequence[Any],
        new: Node,
        accumulate: bool = False,
    ) -> Cases:
        """Only at distinct places along one axis, which are constants."""
        *skipped, last = indices
        places, axis = last and self._graph.constant(last), len(skipped)
        is_list = places is not None and places.dim() == 1 and places.itemsize > 1
        length = self._graph.shape(x)[axis]
        if accumulate or any(skipped) or not is_list or not len(places):
            raise Unreadable(f"it applies {node.target}")
        if places.min() < 0 or places.max() >= length or len(places.unique()) < len(places):
            raise Unreadable("it writes to the same place twice, or to none")
        numbers, cases = np.full(length, -1), list[Any]()
        numbers[places.numpy()] = np.arange(len(places))
        side, wanted = at[axis].along_one_axis(region)
        inside = replaced(at, axis, Index(**{side: numbers[wanted.clip(0, length - 1)]}))
        for part, is_new in at[axis].cases(region, lambda i: np.isin(i, places.numpy())):
            cases += self.same(node, inside, part, new) if is_new else self.element(x, at, part)
        return cases

    def unfold(
        self, _: Node, at: Indices, region: Region, x: Node, axis: int, __: int, step: int
    ) -> Cases:
        *outer, inner = at
        return self.element(x, outer and replaced(outer, axis, outer[axis] * step + inner), region)

    def view_as(self, _: Node, at: Indices, region: Region, x: Node, dtype: torch.dtype) -> Cases:
        """The same bytes as another dtype. That may join elements of the last axis, or cut them."""
        old, new = x.meta["val"].itemsize, dtype.itemsize
        if old > new:
            whole = self._divided(at[-1], old // new, self._graph.shape(x)[-1], region)
            return [
                (part, Word(bits_of(value)[8 * new * number :][: 8 * new], dtype))
                for own, number in (at[-1] + whole * -(old // new)).cases(region)
                for part, value in self._plain(self.element(x, replaced(at, -1, whole), own))
            ]
        count = new // old
        places = [replaced(at, -1, at[-1] * count + i) for i in range(count)] if count > 1 else [at]
        pieces = [self._plain(self.element(x, each, region)) for each in places]
        return [(part, joined(found, dtype)) for part, found in together(region, pieces)]

    def index(self, _: Node, at: Indices, region: Region, x: Node, indices: Sequence[Any]) -> Cases:
        shape = self._graph.shape(x)
        axes = [axis for axis, each in enumerate(indices) if each is not None]
        rank = len(at) - len(shape) + len(axes)
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # where the new axes are put
        own, others = at[first : first + rank], [*at[:first], *at[first + rank :]]
        found = [self._indices(indices[axis], own, region, shape[axis]) for axis in axes]
        cases: Cases = []
        for part, chosen in together(region, found):
            rest, picked = iter(others), dict(zip(axes, chosen, strict=True))
            cases += self.element(x, [picked.get(a) or next(rest) for a in range(len(shape))], part)
        return cases

    def embedding(
        self, node: Node, at: Indices, region: Region, x: Node, rows: Node, *_: Any
    ) -> Cases:
        return self.index(node, at, region, x, [rows])

    def gather(
        self, _: Node, at: Indices, region: Region, x: Node, axis: int, index: Node, **__: Any
    ) -> Cases:
        if not at or len(self._graph.shape(x)) != len(at):
            raise Unreadable("it gathers a single number")
        found = self._indices(index, at, region, self._graph.shape(x)[axis])
        return [case for part, i in found for case in self.element(x, replaced(at, axis, i), part)]


_RULES: dict[Any, Callable[..., Cases]] = {
    **dict.fromkeys(
        (
            aten.clone.default,
            aten.alias.default,
            aten.detach.default,
            aten.expand.default,
            aten.lift_fresh_copy.default,
            aten._to_copy.default,
            prims.convert_element_type.default,
        ),
        Walk.same,
    ),
    **dict.fromkeys(
        (
            aten.view.default,
            aten.reshape.default,
            aten._unsafe_view.default,
            aten.unsqueeze.default,
            aten.squeeze.default,
            aten.squeeze.dim,
            aten.squeeze.dims,
        ),
        Walk.reshape,
    ),
    aten.copy.default: Walk.copy,
    aten.full.default: Walk.full,
    aten.permute.default: Walk.permute,
    aten.slice.Tensor: Walk.slice,
    aten.select.int: Walk.select,
    operator.getitem: Walk.piece,
    aten.as_strided.default: Walk.as_strided,
    aten.constant_pad_nd.default: Walk.pad,
    aten.sum.dim_IntList: Walk.sum,
    aten.flip.default: Walk.flip,
    prims.rev.default: Walk.flip,
    aten.repeat.default: Walk.repeat,
    aten.cat.default: Walk.cat,
    aten.slice_scatter.default: Walk.slice_scatter,
    aten.select_scatter.default: Walk.select_scatter,
    aten.index_put.default: Walk.index_put,
    aten.unfold.default: Walk.unfold,
    aten.view.dtype: Walk.view_as,
    aten.index.Tensor: Walk.index,
    aten._unsafe_index.Tensor: Walk.index,
    aten.embedding.default: Walk.embedding,
    aten.gather.default: Walk.gather,
}


def _range(length: int, start: int | None = None, end: int | None = None, step: int = 1) -> range:
    return range(length)[start:end:step]
