"""A product's tensors, and the library calls that compute it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from string import digits

import torch

from inductor_rocm.autotune.gemm import verify
from inductor_rocm.autotune.gemm.candidate import part_suffixes
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.operands import Operands, without_broadcast
from inductor_rocm.autotune.plan import Plan
from inductor_rocm.blas import call
from inductor_rocm.compat import settings
from inductor_rocm.heuristics import GemmConfig


@dataclass(frozen=True)
class Product:
    """One product as the vendor library sees it, with any int8 weights widened and scaled."""

    a: torch.Tensor
    b: torch.Tensor
    scales: tuple[torch.Tensor, ...]  # of fp8 operands; these and the bias have the output's shape
    bias: torch.Tensor | None
    out: torch.Tensor
    fast_sums: bool

    def sliced(self, index: tuple[slice, ...], out: torch.Tensor) -> Product:
        *batch, rows, columns = index
        return replace(
            self,
            a=self.a[(*batch, rows)],
            b=self.b[(*batch, slice(None), columns)],
            scales=tuple(scale[index] for scale in self.scales),
            bias=None if self.bias is None else self.bias[index],
            out=out,
        )

    def library(self, name: str | None) -> None:
        """Compute the output as Inductor's call to the vendor library does."""
        a, b, out = self.a, self.b, self.out
        if self.scales:
            bias = None if self.bias is None else self.bias[0]
            scales = map(without_broadcast, self.scales)
            torch.ops.aten._scaled_mm(a, b, *scales, bias, None, out.dtype, self.fast_sums, out=out)
        elif a.dtype == torch.int8:
            torch.ops.aten._int_mm(a, b, out=out)
        elif a.dtype != out.dtype:
            (torch.ops.aten.mm if a.dim() == 2 else torch.ops.aten.bmm)(a, b, out.dtype, out=out)
        else:
            call.product(name, a, b, self.bias, out)


class GemmOperands(Operands[GemmProblem]):
    def __init__(self, plan: Plan[GemmProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        self.products = [self._product(suffix) for suffix in part_suffixes(self.problem)]

    def bounds(self, name: str) -> tuple[float, float] | None:
        """Two of the inputs give a product of unit variance."""
        unit, small = math.sqrt(3), math.sqrt(3 / self.problem.k.value)
        a, scale = small if self.problem.has_int8_weights else unit, (0.25, 0.75)
        known = {
            "a": (-a, a),
            "b": (-small, small),
            "scale_a": scale,
            "scale_b": scale,
            "bias": (-1, 1),
        }
        return known.get(name.rstrip(digits))

    def _product(self, suffix: str) -> Product:
        b, out = self.tensors[f"b{suffix}"], self.tensors[f"out{suffix}"]
        names = (f"scale_a{suffix}", f"scale_b{suffix}")
        scales = tuple(self.tensors[name] for name in names if name in self.tensors)
        if self.problem.has_int8_weights:
            b = self.tensors[f"wide_b{suffix}"].copy_(b)
            for scale in scales:
                b.mul_(scale[:1])
            scales = ()
        bias = self.tensors.get(f"bias{suffix}")
        return Product(self.tensors["a"], b, scales, bias, out, self.problem.fast_sums)

    def arguments(self, config: GemmConfig) -> dict[str, torch.Tensor]:
        if config.split_k == 1:
            return self.tensors
        names = (f"sums{suffix}" for suffix in part_suffixes(self.problem))
        sums = zip(names, self.problem.partial_sums(config.split_k), strict=True)
        return self.tensors | self.borrowed(dict(sums))

    def library(self, name: str | None = None) -> None:
        """Compute every output with that library, or with the one that PyTorch prefers."""
        for product in self.products:
            product.library(name)

    def wrong_answer(
        self, launch: Callable[[], object], references: Sequence[str | None]
    ) -> str | None:
        library = next(iter(references), None)
        return verify.wrong_answer(self, launch, use_library=bool(references), library=library)

    @property
    def checks_library(self) -> bool:
        return not settings.library_rounds_sums(self.problem.dtype)  # or no check would pass it
