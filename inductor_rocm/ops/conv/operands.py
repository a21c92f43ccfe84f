"""A convolution's tensors while it is tuned, and the library's call."""

from __future__ import annotations

import functools
import math

import torch

from inductor_rocm.compat import conv as compat
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.operands import Operands, randomise
from inductor_rocm.tuning.problem import Tensors
from inductor_rocm.tuning.tensors import inverse

_WINOGRAD_ERROR = 4  # times a plain sum's; the library may transform its operands, and round them


class ConvOperands(Operands[ConvProblem]):
    checks_library = False  # it writes an output of its own, which must then agree with ours

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        """The output gets about unit variance."""
        small = math.sqrt(3 * self.problem.phases / self.problem.terms)
        bound = {"x": math.sqrt(3), "w": small, "bias": 1}[name]
        randomise(memory, -bound, bound, generator)

    def library(self, name: str | None = None) -> Tensors:
        """Without the bias, which Inductor adds in a kernel of its own."""
        x, weight = self._library_operands
        return {"out": torch.convolution(x, weight, None, *self.problem.geometry)}

    def differs_from_library(self, name: str | None) -> str | None:
        """The library is never given a slice: MIOpen would search again for each new shape."""
        problem, expected = self.problem, self.library()["out"]
        if problem.bias:
            expected += self.tensors["bias"]
        size = verify.largest(expected)
        dtype = "tf32" if problem.dtype == "fp32" and compat.library_may_round() else problem.dtype
        allowed = _WINOGRAD_ERROR * verify.tolerance(dtype, problem.terms)
        return verify.judge([(verify.largest(expected.sub_(self.tensors["out"])), size)], allowed)

    @functools.cached_property
    def _library_operands(self) -> list[torch.Tensor]:
        return [in_format(self.tensors[name], self.problem) for name in "xw"]


def in_format(tensor: torch.Tensor, problem: ConvProblem) -> torch.Tensor:
    """Inductor gives the library all its operands in one format."""
    ordered = tensor.permute(problem.library_order).contiguous()
    # A view gives axes of length 1 their usual strides, from which PyTorch reads the format.
    return ordered.view(-1).view(ordered.shape).permute(inverse(problem.library_order))
