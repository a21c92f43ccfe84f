"""The models that `compare` takes when it is given none. They have random fp16 weights."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from inductor_rocm.tools.compare.plan import Size
from inductor_rocm.tools.compare.workload import ModelStep
from inductor_rocm.tools.decoder import KV_GROUP, DecoderLayer


class _Decoder(nn.Module):
    def __init__(self, size: Size, weights: str | None = None) -> None:
        super().__init__()
        layers = [DecoderLayer(size.width, size.hidden, size.head_size) for _ in range(size.layers)]
        self.layers = nn.ModuleList(layers).half()
        for layer in layers if weights else ():
            layer.pack(str(weights))

    def forward(self, x: Tensor, caches: list[Tensor] | None = None) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x, caches[index] if caches else None)
        return x


class _Residual(nn.Sequential):
    """As in the decoder of a diffusion model."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        for _ in range(2):
            convolution = nn.Conv2d(channels, channels, 3, padding=1)
            self.extend(nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU(), convolution))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _prompt(size: Size, *, backward: bool) -> ModelStep:
    x = torch.randn(1, size.tokens, size.width).half()
    return ModelStep(_Decoder(size), [x], {}, backward=backward)


def _token(size: Size, weights: str | None = None) -> ModelStep:
    shape = 2, 1, size.width // size.head_size // KV_GROUP, size.tokens, size.head_size
    caches = [torch.randn(shape).half() for _ in range(size.layers)]
    x = torch.randn(1, 1, size.width).half()
    return ModelStep(_Decoder(size, weights), [x, caches], {}, backward=False)


def _image(size: Size) -> ModelStep:
    model = nn.Sequential(*(_Residual(size.channels) for _ in range(size.layers))).half()
    x = torch.randn(1, size.channels, size.image_side, size.image_side).half()
    return ModelStep(model, [x], {}, backward=False)


_MODELS = {
    "prefill": functools.partial(_prompt, backward=False),
    "decode": _token,
    "decode-q4_k": functools.partial(_token, weights="q4_k"),
    "training": functools.partial(_prompt, backward=True),
    "convolutions": _image,
}


def build(name: str, size: Size, device: torch.device) -> ModelStep:
    with device:
        return _MODELS[name](size)  # type: ignore[operator]
