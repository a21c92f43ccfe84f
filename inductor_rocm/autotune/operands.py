"""The tensors that a problem's candidates share. All are carved from one allocation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from string import digits

import torch

from inductor_rocm import blas
from inductor_rocm.autotune.candidate import part_suffixes
from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.plan import Plan, arena_tensors, padded, tensor_bytes
from inductor_rocm.autotune.problem import GemmProblem, Tensor

_FP8_UNDER_TWO = -0x41  # a mask that clears the exponent's top bit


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
            scales = map(_without_broadcast, self.scales)
            torch.ops.aten._scaled_mm(a, b, *scales, bias, None, out.dtype, self.fast_sums, out=out)
        elif a.dtype == torch.int8:
            torch.ops.aten._int_mm(a, b, out=out)
        elif a.dtype != out.dtype:
            (torch.ops.aten.mm if a.dim() == 2 else torch.ops.aten.bmm)(a, b, out.dtype, out=out)
        else:
            blas.product(name, a, b, self.bias, out)


class Operands:
    """Random inputs, scaled so that no type overflows, and room for the output.

    They are random because a GPU draws less power, and so runs faster, on zeros.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.problem = problem = plan.problem
        arena = _Arena(torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device))
        generator = torch.Generator(device).manual_seed(0)  # not the user's
        self.tensors = {}
        for name, tensor in arena_tensors(problem).items():
            memory = arena.take(tensor_bytes(tensor)).view(STORAGE[tensor.dtype].torch)
            if bounds := _bounds(problem).get(name.rstrip(digits)):
                _randomise(memory, bounds, generator)
            self.tensors[name] = _view(memory, tensor)
        self.products = [self._product(suffix) for suffix in part_suffixes(problem)]
        self.scratch = arena.take(padded(plan.slice_bytes))
        self.flush = arena.take(plan.flush_bytes).view(torch.half) if plan.flush_bytes else None
        if self.flush is not None:
            self.flush.zero_()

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

    def partial_sums(self, split_k: int) -> dict[str, torch.Tensor]:
        """They borrow the reference's space, which is free until the launch has finished."""
        if split_k == 1:
            return {}
        arena = _Arena(self.scratch)
        parts = zip(part_suffixes(self.problem), self.problem.partial_sums(split_k), strict=True)
        return {
            f"sums{suffix}": _view(arena.take(tensor_bytes(t)).view(STORAGE[t.dtype].torch), t)
            for suffix, t in parts
        }

    def library(self, name: str | None = None) -> None:
        """Compute every output with that library, or with the one that PyTorch prefers."""
        for product in self.products:
            product.library(name)


class _Arena:
    def __init__(self, memory: torch.Tensor) -> None:
        self._unused = memory

    def take(self, count: int) -> torch.Tensor:
        part, self._unused = self._unused.split([count, len(self._unused) - count])
        return part


def _bounds(problem: GemmProblem) -> dict[str, tuple[float, float]]:
    """The range of each floating-point input. Two of them give a product of unit variance."""
    unit, small = math.sqrt(3), math.sqrt(3 / problem.k.value)
    a = small if problem.has_int8_weights else unit
    scale = (0.25, 0.75)
    return {"a": (-a, a), "b": (-small, small), "scale_a": scale, "scale_b": scale, "bias": (-1, 1)}


def _randomise(
    memory: torch.Tensor, bounds: tuple[float, float], generator: torch.Generator
) -> None:
    if memory.itemsize > 1:
        memory.uniform_(*bounds, generator=generator)
        return
    bits = memory.view(torch.int8).random_(-128, 128, generator=generator)
    if memory.is_floating_point():
        bits.bitwise_and_(_FP8_UNDER_TWO).bitwise_or_(1)  # to one family, "minus zero" is NaN


def _view(memory: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    # The library takes its leading dimension from a stride even where that axis has length 1.
    strides = [
        tensor.span if size.value == 1 else stride.value
        for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    memory = memory[0 if tensor.aligned else 1 :]
    return memory.as_strided([size.value for size in tensor.shape], strides)


def _without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
