"""The tensors that a problem's candidates share. All are carved from one allocation."""

from __future__ import annotations

import math

import torch

from inductor_rocm.autotune.plan import Plan, padded, tensor_bytes
from inductor_rocm.autotune.problem import Dim, Operand, span

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


class Operands:
    """Random inputs, scaled so that the product has unit variance, and room for the output.

    They are random because a GPU draws less power, and so runs faster, on zeros.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.problem = problem = plan.problem
        self.dtype = DTYPES[problem.dtype]
        self._unused = torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device)
        generator = torch.Generator(device).manual_seed(0)  # not the user's
        bounds = {"a": math.sqrt(3), "b": math.sqrt(3 / problem.k.value), "bias": 1.0}

        tensors = {}
        for name, (shape, operand) in problem.tensors().items():
            memory = self._take(tensor_bytes(shape, operand, problem.item_bytes))
            if name in bounds:
                memory.uniform_(-bounds[name], bounds[name], generator=generator)
            tensors[name] = _view(memory[0 if operand.aligned else 1 :], shape, operand)
        self.arguments = tuple(tensors.values())
        self.a, self.b, self.out = tensors["a"], tensors["b"], tensors["out"]
        self.bias = tensors.get("bias")
        self.scratch = self._take(padded(plan.slice_bytes))
        self.flush = self._take(plan.flush_bytes).zero_() if plan.flush_bytes else None

    def _take(self, count: int) -> torch.Tensor:
        part, self._unused = self._unused[:count], self._unused[count:]
        return part.view(self.dtype)

    def library(self) -> None:
        """Compute the output as Inductor's call to the vendor library does."""
        library_product(self.a, self.b, self.bias, self.out)


def library_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    if bias is None:
        (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out=out)
    elif a.dim() == 3:
        torch.baddbmm(bias, a, b, out=out)
    else:  # the library fuses a bias only if it is given as a vector
        is_vector = bias.stride(0) == 0 or bias.size(0) == 1
        torch.addmm(bias[0] if is_vector else bias, a, b, out=out)


def _view(memory: torch.Tensor, shape: tuple[Dim, ...], operand: Operand) -> torch.Tensor:
    # The library takes its leading dimension from a stride even where that axis has length 1.
    whole = span(shape, operand)
    strides = [
        whole if size.value == 1 else stride.value
        for size, stride in zip(shape, operand.strides, strict=True)
    ]
    return memory.as_strided([size.value for size in shape], strides)
