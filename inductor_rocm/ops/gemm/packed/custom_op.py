"""The op that takes the place of a dequantisation and its matmul, and how it is read."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from inductor_rocm.compat import ir
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed import reference
from inductor_rocm.ops.gemm.packed.problem import PackedProblem, stored_names
from inductor_rocm.ops.gemm.packed.reading.reader import Source
from inductor_rocm.ops.gemm.packed.recipe import Recipe
from inductor_rocm.ops.launching import Blank
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES


def encoded(recipe: Recipe, sources: Sequence[Source]) -> str:
    """As an argument of the op, it is part of the keys of Inductor's caches."""
    return pickle.dumps((recipe, sources)).hex()


@functools.lru_cache(maxsize=1024)
def _decoded(text: str) -> tuple[Recipe, Sequence[Source]]:
    return pickle.loads(bytes.fromhex(text))


def flattened(
    recipe: Recipe, stored: Sequence[Tensor], sources: Sequence[Source], lengths: Sequence[int]
) -> list[Tensor]:
    """Each of a recipe's tensors as one run of memory of that length, with its tables."""
    flat, own = [], (n for n, each in zip(lengths, recipe.tensors, strict=True) if not each.table)
    for tensor, source, length in zip(stored, sources, own, strict=True):
        if tensor.stride() != source.strides:
            tensor = tensor.new_empty_strided(tensor.shape, source.strides).copy_(tensor)
        flat.append(tensor.as_strided([length], [1], tensor.storage_offset() + source.start))
    return recipe.with_tables(flat, lambda table: table.constants(stored[0].device))


@torch.library.custom_op("inductor_rocm::packed_mm", mutates_args=())
def _packed_mm(
    a: Tensor, stored: Sequence[Tensor], text: str, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """`addmm` with the weights of a recipe. This body runs only where no kernel of ours can."""
    recipe, sources = _decoded(text)
    flat = flattened(recipe, stored, sources, [each.length for each in recipe.tensors])
    b = reference.widen(recipe, flat, a.new_empty(recipe.k, recipe.n))
    return torch.addmm(a.new_zeros(()) if bias is None else bias, a, b, alpha=alpha, beta=beta)


@_packed_mm.register_fake
def _(a: Tensor, stored: Sequence[Tensor], text: str, *rest: Any) -> Tensor:
    return a.new_empty(a.shape[0], _decoded(text)[0].n)


packed_mm = torch.ops.inductor_rocm.packed_mm.default


@dataclass(frozen=True, kw_only=True)
class PackedMatmul(Matmul):
    """Its `b` only describes the widened weights, and cannot be computed with."""

    recipe: Recipe
    sources: Sequence[Source]
    stored: Sequence[ir.Node]

    @property
    def weights(self) -> Sequence[ir.Node]:
        return self.stored

    def in_memory(self) -> PackedMatmul:
        small = {name: ir.in_memory(node) for name, node in self.inputs.items() if name != "b"}
        pairs = zip(self.stored, self.sources, strict=True)
        return replace(self, **small, stored=[ir.strided(x, each.strides) for x, each in pairs])

    def tensors(self, number: str = "") -> dict[str, ir.Node | Blank]:
        tensors = super().tensors(number)
        del tensors[f"b{number}"]
        lengths = (each.length for each in self.recipe.tensors if not each.table)
        described = zip(self.stored, self.sources, lengths, strict=True)
        given = (ir.run_of(node, source.start, length) for node, source, length in described)
        runs = self.recipe.with_tables(
            given, lambda table: ir.constant(table.constants, self.a.get_device())
        )
        return tensors | dict(zip(stored_names(self.recipe, number), runs, strict=True))

    def problem(self) -> PackedProblem:
        given = (ir.is_aligned(node, ALIGNMENT_BYTES) for node in self.stored)
        aligned = self.recipe.with_tables(given, lambda _: True)
        return PackedProblem.of(super().problem(), self.recipe, aligned)


def read(
    a: ir.Node,
    stored: Sequence[ir.Node],
    text: str,
    bias: ir.Node | None,
    alpha: float,
    beta: float,
) -> PackedMatmul:
    recipe, sources = _decoded(text)
    strides = (1, recipe.k) if recipe.runs_along_k else (recipe.n, 1)
    b = ir.described("weights", a.get_device(), a.get_dtype(), (recipe.k, recipe.n), strides)
    return PackedMatmul(
        a,
        b,
        a.get_dtype(),
        bias=bias,
        alpha=alpha,
        beta=beta,
        recipe=recipe,
        sources=sources,
        stored=stored,
    )
