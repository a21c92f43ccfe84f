"""Read a matmul's operand into a recipe, or say why that is not possible."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from inductor_rocm.compat import gpu
from inductor_rocm.ops.gemm.packed.reading.assembly import Assembly
from inductor_rocm.ops.gemm.packed.reading.indices import Index, Region, Unreadable
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.reading.walk import TooLong, Walk
from inductor_rocm.ops.gemm.packed.recipe import Apply, Code, Expr, Field, Recipe, Stored
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES

_COMPUTED_SHARE = 1 / 8  # of a byte for each weight: room for scales, but not for the weights


class Source(NamedTuple):
    """Where one of a recipe's tensors lies in a tensor of the graph."""

    start: int
    strides: tuple[int, ...]  # that the graph's tensor must have


class Reading(NamedTuple):
    recipe: Recipe
    sources: tuple[Source, ...]
    tensors: Sequence[Any]  # the graph's nodes for those of the recipe's tensors that are no tables


class Reader:
    """Serves one graph, whose layers mostly repeat."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Reading | str] = {}

    def read(self, subgraph: Subgraph, is_transposed: bool = False) -> Reading | str:
        """The subgraph's result is K x N, or N x K if it `is_transposed`. It may have a batch."""
        with gpu.real_tensors(), torch.device("cpu"):
            key = subgraph.fingerprint(), is_transposed
            if key not in self._known:
                try:
                    self._known[key] = _read(subgraph, is_transposed)
                except Unreadable as reason:
                    self._known[key] = str(reason)
                except (TooLong, RecursionError):
                    self._known[key] = "it takes too many ops"
        if isinstance(found := self._known[key], str):
            return found
        return found._replace(tensors=[subgraph.nodes[number] for number in found.tensors])


def _read(subgraph: Subgraph, is_transposed: bool) -> Reading:
    """In what it returns, a node is given by its number in the subgraph."""
    order = -1 if is_transposed else 1
    *batch, rows, columns = subgraph.shape(subgraph.result)
    k, n = (rows, columns)[::order]
    at = [Index() for _ in batch] + [Index(k=np.arange(k)), Index(n=np.arange(n))][::order]
    walk = Walk(subgraph)
    regions, found = zip(
        *walk.element(subgraph.result, at, Region(np.ones(k, bool), np.ones(n, bool))), strict=True
    )
    assembly = Assembly(regions)
    recipe = Recipe(k, n, assembly.expr(found), ())

    for node in (
        each for each in assembly.tensors if isinstance(each, Node) and each in walk.stops
    ):
        is_moved = node.target is torch.ops.prims.device_put.default
        size = math.prod(subgraph.shape(node)) * node.meta["val"].itemsize
        if size > max(_COMPUTED_SHARE * k * n, 2**10) and not is_moved:
            raise Unreadable(walk.stops[node])
    own = recipe.own_fields
    if not own:
        raise Unreadable(
            next(iter(walk.stops.values()), "no weight has stored bits of its own at a fixed place")
        )
    if own[0].width > 8 and not _is_shifted(recipe, own[0]):
        raise Unreadable(next(iter(walk.stops.values()), "each weight has more than 8 bits"))

    stored, sources = zip(
        *(_extent(recipe, number, each, subgraph) for number, each in enumerate(assembly.tensors)),
        strict=True,
    )
    starts = [
        8 * source.start * each.dtype.itemsize for source, each in zip(sources, stored, strict=True)
    ]
    given = tuple(source for source, each in zip(sources, stored, strict=True) if not each.table)
    numbered = [subgraph.nodes.index(x) for x in assembly.tensors if isinstance(x, Node)]
    return Reading(Recipe(k, n, _moved(recipe.weight, starts), stored), given, numbered)


def _is_shifted(recipe: Recipe, field: Field) -> bool:
    """Whether several weights share the field, as they do a word whose shifts are in memory."""
    return field.width <= 8 * math.prod(recipe.block(field.position))


def _extent(recipe: Recipe, number: int, tensor: Any, subgraph: Subgraph) -> tuple[Stored, Source]:
    """The part of a tensor that is read. So layers that are slices of one stack share a recipe."""
    if not isinstance(tensor, Node):
        return Stored(tensor.dtype, len(tensor), tensor.numpy().tobytes()), Source(0, (1,))
    dtype, strides = tensor.meta["val"].dtype, subgraph.strides(tensor)
    fields = [field for code in recipe.codes for field in code.fields if field.tensor == number]
    if any(field.moves for field in fields):
        steps = zip(subgraph.shape(tensor), strides, strict=True)
        start, end = 0, 1 + sum((size - 1) * stride for size, stride in steps)
    else:
        ends = [(*recipe.extremes(field.position), field.width) for field in fields]
        start = (
            min(low for low, _, _ in ends)
            // (8 * ALIGNMENT_BYTES)
            * ALIGNMENT_BYTES
            // dtype.itemsize
        )
        end = -(-max(high + width for _, high, width in ends) // (8 * dtype.itemsize))
    dtype = torch.uint8 if dtype.itemsize == 1 else dtype
    return Stored(dtype, end - start), Source(start, tuple(strides))


def _moved(expr: Expr, starts: Sequence[int]) -> Expr:
    """Count each tensor's bits from its own start."""

    def moved(field: Field) -> Field:
        position = replace(field.position, offset=field.position.offset - starts[field.tensor])
        moves = tuple((_moved(index, starts), step) for index, step in field.moves)
        return replace(field, position=position, moves=moves)

    if isinstance(expr, Apply):
        return replace(expr, args=tuple(_moved(argument, starts) for argument in expr.args))
    return replace(expr, fields=tuple(map(moved, expr.fields))) if isinstance(expr, Code) else expr
