"""A GEMM's tensors while it is tuned, and the library calls that compute it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from string import digits

import torch

from inductor_rocm.compat import settings
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.operands import Operands, randomise, without_broadcast
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.vendor import call

aten = torch.ops.aten


class GemmOperands(Operands[GemmProblem]):
    def __init__(self, plan: Plan[GemmProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        self.checks_library = not settings.library_rounds_sums(
            self.problem.dtype
        )  # none would pass

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        """The outputs get about unit variance."""
        unit, small = math.sqrt(3), math.sqrt(3 / self.problem.k.value)
        bounds = {"a": (-unit, unit), "b": (-small, small), "bias": (-1, 1)}
        bounds |= {"thin_a": (-1, 1), "thin_b": (-0.5, 0.5)}
        bounds |= dict.fromkeys(["scale_a", "scale_b"], (0.25, 0.75))
        if (role := name.rstrip(digits)) in bounds:
            randomise(memory, *bounds[role], generator)

    def library(self, name: str | None = None) -> None:
        for number in self.problem.named_parts():
            out = self.tensors[f"out{number}"]
            self._by_library(name, number, (slice(None),) * out.dim(), out)

    def differs_from_library(self, name: str | None) -> str | None:
        return verify.judge(self._slice_by_slice(name), self.problem.tolerance)

    def _slice_by_slice(self, library: str | None) -> Iterator[verify.Comparison]:
        for number in self.problem.named_parts():
            out = self.tensors[f"out{number}"]
            scratch = self.scratch.view(out.dtype)
            for index in verify.slices(out.shape, scratch.numel()):
                expected = scratch[: out[index].numel()].view(out[index].shape)
                self._by_library(library, number, index, expected)
                size = verify.largest(expected)
                yield verify.largest(expected.sub_(out[index])), size

    def _by_library(
        self, library: str | None, number: str, index: tuple[slice, ...], out: torch.Tensor
    ) -> None:
        """Compute a box of one output, as Inductor's call to the vendor library does."""
        (*batch, rows, columns), tensors, problem = index, self.tensors, self.problem
        a = tensors["a"][(*batch, rows)]
        b = tensors[f"b{number}"][(*batch, slice(None), columns)]
        bias = tensors[f"bias{number}"][index] if problem.bias else None
        if problem.dtype == "fp8":
            scales = (without_broadcast(tensors[f"scale_{x}{number}"][index]) for x in "ab")
            vector = None if bias is None else bias[0]
            aten._scaled_mm(a, b, *scales, vector, None, out.dtype, problem.fast_sums, out=out)
        elif problem.dtype == "int8":
            aten._int_mm(a, b, out=out)
        elif a.dtype != out.dtype:
            (aten.mm if a.dim() == 2 else aten.bmm)(a, b, out.dtype, out=out)
        else:
            call.matmul(library, a, b, bias, out)
