"""Some elements of a convolution's output, in plain PyTorch and float64 on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from inductor_rocm.tuning.problem import Expected, Tensors, Where
from inductor_rocm.tuning.verify import gather, sum_of_products


class Axis(NamedTuple):
    """How the kernel moves along one axis of the image."""

    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    output_padding: int = 0

    @property
    def tap_period(self) -> int:
        """In a transposed convolution, only every so many taps reach one output pixel."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def output_size(self, size: int, transposed: bool) -> int:
        overhang = self.dilation * (self.kernel - 1) - 2 * self.padding
        if transposed:
            return (size - 1) * self.stride + overhang + self.output_padding + 1
        return (size - overhang - 1) // self.stride + 1

    def sources(self, pixels: torch.Tensor, size: int, transposed: bool) -> torch.Tensor:
        """For each output pixel and each tap, the input pixel that it reads, or -1 for none."""
        shifts = torch.arange(self.kernel, device="cpu") * self.dilation - self.padding
        places = pixels[:, None] * self.stride + shifts
        if transposed:
            places = pixels[:, None] - shifts
            places = (places // self.stride).where(places % self.stride == 0, -1)
        return places.where((places >= 0) & (places < size), -1)


def geometry(axes: Sequence[Axis], transposed: bool, groups: int) -> tuple[Any, ...]:
    """The last arguments of `torch.convolution`."""
    _, stride, padding, dilation, output_padding = map(list, zip(*axes, strict=True))
    return stride, padding, dilation, transposed, output_padding, groups


def reference(
    tensors: Tensors, where: Where, axes: Sequence[Axis], groups: int, transposed: bool
) -> Expected:
    (images, channels, *pixels), x, w = where, tensors["x"], tensors["w"]
    group_in, group_out, rank = x.size(1) // groups, tensors["out"].size(1) // groups, len(axes)
    used, group = (channels // group_out).unique(return_inverse=True)
    inputs = (used[:, None] * group_in + torch.arange(group_in, device="cpu")).flatten()
    sources = [
        axis.sources(at, size, transposed)
        for axis, at, size in zip(axes, pixels, x.shape[2:], strict=True)
    ]
    windows = gather(x, [images, inputs, *(each.flatten() for each in sources)])
    for at, each in enumerate(sources):
        windows.movedim(2 + at, -1)[..., each.flatten() < 0] = 0
    # [image, group, channel, pixel, tap, pixel, tap...] to [image, group, pixel..., term]
    windows = windows.reshape(
        len(images), len(used), group_in, *(n for s in sources for n in s.shape)
    )
    windows = windows.permute(0, 1, *range(3, 3 + 2 * rank, 2), *range(2, 3 + 2 * rank, 2))
    if transposed:
        weights = gather(w, [inputs, channels % group_out]).unflatten(0, (len(used), group_in))
        weights = weights[group, :, torch.arange(len(channels), device="cpu")]
    else:
        weights = gather(w, [channels])

    def convolve(windows: torch.Tensor, weights: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        by_group = torch.einsum("bg...t,ct->bgc...", windows, weights)
        return sum(bias, by_group[:, group, torch.arange(len(channels), device="cpu")])

    bias = [gather(tensors["bias"], where)] if "bias" in tensors else []
    return sum_of_products(convolve, windows.flatten(2 + rank), weights.flatten(1), *bias)
