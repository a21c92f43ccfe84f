"""Packed experts: one recipe serves them all, since each lies a fixed step after the last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Node

from inductor_rocm.compat import joint_graph
from inductor_rocm.ops.gemm.packed import reference
from inductor_rocm.ops.gemm.packed.layouts import locate
from inductor_rocm.ops.gemm.packed.reading.reader import Reading
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.recipe import Position, Recipe, parts


class Packing(NamedTuple):
    recipe: Recipe  # of the first expert
    steps: tuple[int, ...]  # in each of its tensors, from one expert to the next

    def lengths(self, experts: int) -> list[int]:
        pairs = zip(self.recipe.tensors, self.steps, strict=True)
        return [stored.length + (experts - 1) * step for stored, step in pairs]

    def of_expert(self, tensors: Sequence[torch.Tensor], expert: int) -> list[torch.Tensor]:
        described = zip(tensors, self.recipe.tensors, self.steps, strict=True)
        return [x[expert * step :][: stored.length] for x, stored, step in described]

    def weights(
        self, tensors: Sequence[torch.Tensor], expert: int, columns: torch.Tensor
    ) -> torch.Tensor:
        own = self.of_expert(tensors, expert)
        return reference.weights(self.recipe, own, torch.arange(self.recipe.k), columns)


def split(whole: Recipe, experts: int) -> Packing | None:
    """`whole` has the columns of all experts side by side. None if they are not all alike."""
    n = whole.n // experts

    def step(position: Position) -> int | None:
        places = locate(position.n, np.arange(whole.n)).reshape(experts, n)
        steps = np.unique(np.diff(places, axis=0)).tolist() or [0]
        return steps[0] if len(steps) == 1 and steps[0] >= 0 else None

    found: list[set[int | None]] = [set() for _ in whole.tensors]
    for field in (field for code in whole.codes for field in code.fields):
        found[field.tensor].add(step(field.position))
    if any(step(x) != 0 for x in parts(whole.weight) if isinstance(x, Position)):
        return None
    steps, tensors = [], []
    for (bits, *others), stored in zip(found, whole.tensors, strict=True):
        if bits is None or others or bits % (8 * stored.dtype.itemsize) or (bits and stored.table):
            return None
        steps.append(bits // (8 * stored.dtype.itemsize))
        tensors.append(stored._replace(length=stored.length - (experts - 1) * steps[-1]))
    first = whole.with_columns(range(n))
    return Packing(replace(first, tensors=tuple(tensors)), tuple(steps)) if first else None


def before_picking(
    reading: Reading, packing: Packing, picks: Sequence[Node], count: int
) -> tuple[Reading, Packing | None]:
    """Read `stored` in the place of each `stored[ids]`, which has `count` experts."""
    given, tensors, sources, steps = zip(reading.tensors, reading.sources, strict=True), [], [], []
    for stored, step in zip(packing.recipe.tensors, packing.steps, strict=True):
        size = 0
        if not stored.table:
            tensor, source = next(given)
            if tensor in picks:
                tensor = tensor.args[0]
                size = math.prod(Subgraph.shape(tensor)[1:])
                source = source._replace(strides=tuple(Subgraph.strides(tensor)))
                if (
                    not joint_graph.is_contiguous(tensor.meta["val"])
                    or source.start + stored.length > size
                ):
                    return reading, None
            tensors.append(tensor)
            sources.append(source)
        if count > 1 and step != size:
            return reading, None
        steps.append(size)
    return reading._replace(tensors=tensors, sources=tuple(sources)), packing._replace(
        steps=tuple(steps)
    )
