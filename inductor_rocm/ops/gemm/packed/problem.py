"""A matmul with packed weights, as the tuner sees it."""

from __future__ import annotations

import functools
import string
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.packed import (
    COLUMNS,
    DEPTHS,
    Streamed,
    rank_streamed,
    streamed_clocks,
)
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.epilogues import LAUNCH_SECONDS
from inductor_rocm.ops.gemm.packed import labels, reference
from inductor_rocm.ops.gemm.packed.arithmetic import Arithmetic
from inductor_rocm.ops.gemm.packed.hip_decoder import paired_code
from inductor_rocm.ops.gemm.packed.recipe import Recipe
from inductor_rocm.ops.gemm.packed.units import count_loads
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.support.fingerprint import digest
from inductor_rocm.tuning.dtypes import NAMES, STORAGE
from inductor_rocm.tuning.problem import Tensors, Where
from inductor_rocm.tuning.tensors import Dim, Operand, Tensor

_WIDENING_SHARE = 0.7  # of the memory's peak, that the kernel which widens the weights reaches
_MOST_GATED_WEIGHTS = 32  # in a lane's step; with more, LLVM takes minutes over some formats


def stored_names(recipe: Recipe, number: str = "") -> list[str]:
    """The names of a recipe's tensors in a launch, for the matmul with that number."""
    return [f"w{letter}{number}" for letter in string.ascii_lowercase[: len(recipe.tensors)]]


def widened(recipe: Recipe) -> Operand:
    """How the weights lie once they are written out for a library."""
    return Operand((Dim(1), Dim(recipe.k)) if recipe.runs_along_k else (Dim(recipe.n), Dim(1)))


@dataclass(frozen=True, kw_only=True)
class PackedProblem(GemmProblem):
    """Its `b` is in memory only where a library computes it."""

    recipe: Recipe
    aligned: tuple[bool, ...]  # for each of the recipe's tensors

    @classmethod
    def of(cls, dense: GemmProblem, recipe: Recipe, aligned: Iterable[bool]) -> PackedProblem:
        settings = {field.name: getattr(dense, field.name) for field in fields(dense)}
        return cls(**settings, recipe=recipe, aligned=tuple(aligned))

    @property
    def torch_dtype(self) -> torch.dtype:
        return STORAGE["fp32" if self.dtype == "tf32" else self.dtype].torch

    @property
    def bits(self) -> float:
        """For each weight, with its share of the scales."""
        parts: Any = self.parts()
        return 8 * sum(part.recipe.nbytes for part in parts) / (self.k.value * self.columns)

    def weight_names(self, number: str = "") -> list[str]:
        return stored_names(self.recipe, number)

    def own_tensors(self) -> dict[str, Tensor]:
        tensors = {name: tensor for name, tensor in super().own_tensors().items() if name != "b"}
        described = zip(self.weight_names(), self.recipe.tensors, self.aligned, strict=True)
        return tensors | {
            name: Tensor((Dim(stored.length),), (Dim(1),), NAMES[stored.dtype], aligned)
            for name, stored, aligned in described
        }

    def sampled_weights(self, tensors: Tensors, number: str, where: Where) -> torch.Tensor:
        stored = [tensors[name] for name in self.weight_names(number)]
        found = reference.weights(self.recipe, stored, torch.arange(self.recipe.k), where[-1])
        return found.cpu().double()

    def widening_seconds(self, target: Target) -> float:
        moved = self.k.value * self.columns * (self.bits / 8 + self.torch_dtype.itemsize)
        launches = len(self.parts()) * LAUNCH_SECONDS
        return launches + moved / (_WIDENING_SHARE * target.bandwidth_gbs * 1e9)

    def ranked(self, target: Target) -> list[GemmConfig]:
        """A step that divides K needs no mask, and so keeps its wide loads."""
        return sorted(super().ranked(target), key=lambda c: self.k.value % c.block_k > 0)

    def can_launch(self, config: GemmConfig, chip: Chip) -> bool:
        share = config.block_n * config.block_k / (config.num_warps * chip.wave_size)
        return super().can_launch(config, chip) and not (self.gated and share > _MOST_GATED_WEIGHTS)

    def streamed(self, chip: Chip) -> Streamed:
        parts: Any = self.parts()
        pairs = (
            paired_code(Arithmetic(x.recipe, self.torch_dtype).factors.number, self.torch_dtype)
            for x in parts
        )
        widest = max((part.recipe for part in parts), key=lambda recipe: recipe.nbytes)
        return Streamed(
            m=self.m.value,
            n=self.columns,
            k=self.k.value,
            dtype=self.arithmetic(chip),
            bits=self.bits,
            along_k=self.recipe.runs_along_k,
            loads=tuple(
                tuple(count_loads(widest, depth, columns, chip) for columns in COLUMNS)
                for depth in DEPTHS
            ),
            has_pairs=all(code for code, _ in pairs),
            fixed_m=not self.m.dynamic,
        )

    def estimated_seconds(self, target: Target) -> float:
        if self.m.value > MATRIX_SIDE:
            return super().estimated_seconds(target)
        streamed = self.streamed(target.chip)
        best = rank_streamed(target, streamed)[0]
        return streamed_clocks(target, streamed, best) / (target.clock_ghz * 1e9)

    def _description(self, target: Target) -> dict[str, Any]:
        return super()._description(target) | {"weights": min(self.bits, 8)}

    def with_columns(self, n: Dim) -> PackedProblem:
        recipe = self.recipe.narrowed(n.value)
        return replace(self, n=n, recipe=recipe, b=widened(recipe))

    @property
    def weights_name(self) -> str:
        return weights_name(self.recipe, self.aligned)

    def _inputs(self) -> dict[str, str]:
        return super()._inputs() | {"b": self.weights_name}


@functools.lru_cache(maxsize=1024)
def weights_name(recipe: Recipe, aligned: tuple[bool, ...]) -> str:
    return f"{labels.label(recipe)}#{digest(recipe)[:12]}" + "+u" * (not all(aligned))
