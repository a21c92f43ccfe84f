"""Give a model's linear layers packed weights, with the code that users run for them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

_GROUP = 128
_SPREAD = 0.02  # of the weights, as transformers draws them


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class _Int4(nn.Module):
    """Two to a byte, with a scale and a zero point for each group."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        n, k = layer.weight.shape
        scales = (torch.rand(n, k // _GROUP, 1) + 0.5) * _SPREAD / 4.6
        self.codes = _frozen(torch.randint(256, (n, k // 2), dtype=torch.uint8))
        self.scales = _frozen(scales.to(dtype).to(layer.weight.dtype))
        self.zeros = _frozen(torch.randint(7, 9, scales.shape).to(layer.weight.dtype))
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = torch.stack([self.codes & 15, self.codes >> 4], -1).view(
            len(self.codes), -1, _GROUP
        )
        return F.linear(x, ((values.to(x.dtype) - self.zeros) * self.scales).flatten(1), self.bias)


class _Fp8(nn.Module):
    """As ComfyUI stores a model."""

    def __init__(self, layer: nn.Linear, _: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = _frozen(layer.weight.to(torch.float8_e4m3fn)), layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias)


def _q4_k(layer: nn.Linear, _: torch.dtype) -> nn.Module:
    """diffusers' own layer. Each group's scale is half of its block's largest or more."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    n, k = layer.weight.shape
    blocks = torch.randint(256, (n, k // 256, 144), dtype=torch.uint8)
    scale = _SPREAD / 4.6 / 48
    blocks[..., :4] = torch.tensor([scale, 7.5 * scale], dtype=torch.half).view(torch.uint8)
    blocks[..., 4:8] |= 0xA0
    blocks[..., 8:12] = blocks[
        ..., 4:8
    ]  # each least value is as far below 0 as the greatest is above
    blocks[..., 12:16] = (blocks[..., 12:16] & 15) * 17
    packed = GGUFLinear(k, n, compute_dtype=layer.weight.dtype, device="meta")
    packed.weight = GGUFParameter(blocks.flatten(1), quant_type=gguf.GGMLQuantizationType.Q4_K)
    packed.bias = layer.bias
    return packed


_LAYERS = {"int4": _Int4, "fp8": _Fp8, "q4_k": _q4_k}


def quantised(model: nn.Module, weights: str | None, dtype: torch.dtype) -> nn.Module:
    for name, layer in list(model.named_modules()) if weights else ():
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _LAYERS[weights](layer, dtype))
    return model
