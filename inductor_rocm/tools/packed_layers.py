"""Store a model's weights in a named format, which its layers then dequantise at each call."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from inductor_rocm.ops.gemm.packed.formats import FORMATS


def suits(weight: Tensor, format_name: str) -> bool:
    """`weight` is [..., outputs, inputs]."""
    form, (n, k) = FORMATS[format_name], weight.shape[-2:]
    return n % form.n_multiple == 0 and k % form.k_multiple == 0


def pack(module: nn.Module, name: str, format_name: str, *, is_transposed: bool = False) -> None:
    """The weights become random ones. A transposed parameter is [..., inputs, outputs]."""
    weight = module.get_parameter(name).requires_grad_(False)
    packing = _Packing(format_name, weight, is_transposed)
    parametrize.register_parametrization(module, name, packing, unsafe=True)


class _Packing(nn.Module):
    like: Tensor  # has the model's dtype, and follows a cast of the model

    def __init__(self, format_name: str, weight: Tensor, is_transposed: bool) -> None:
        super().__init__()
        self.format, self.is_transposed = FORMATS[format_name], is_transposed
        self.shape = (weight.mT if is_transposed else weight).shape
        self.rows = self.shape[:-1].numel()
        self.register_buffer("like", weight.new_empty(0), persistent=False)

    def forward(self, *stored: Tensor) -> Tensor:
        weight = self.format.weight(stored, self.rows, self.like.dtype).view(self.shape)
        return weight.mT if self.is_transposed else weight

    def right_inverse(self, weight: Tensor) -> list[Tensor]:
        kind = self.rows, self.shape[-1], weight.dtype
        if weight.is_meta:
            return [
                weight.new_empty(size, dtype=dtype) for size, dtype in self.format.tensors(*kind)
            ]
        with torch.device("cpu"):
            return self.format.sample(*kind, weight.device)
