"""What `inductor-rocm selftest` runs of the convolution."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from inductor_rocm.ops.check import Case, in_triton, randn, sized
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.verify import tolerance


def _layer(runtime: Runtime, *, depthwise: bool = False, transposed: bool = False) -> Case:
    batch, channels, side = sized(runtime, (4, 128, 56), (1, 16, 11))
    groups = channels if depthwise else 1
    sizes = (batch, channels, side, side), (channels, channels // groups, 3, 3)
    x, weight = (randn(*size).contiguous(memory_format=torch.channels_last) for size in sizes)
    convolve = functools.partial(F.conv_transpose2d, stride=2) if transposed else F.conv2d
    return Case(
        lambda x, weight, bias: convolve(x, weight, bias, padding=1, groups=groups).relu(),
        [x, weight, randn(channels)],
        tolerance("fp16", weight[0].numel()),
    )


CHECKS = {
    "conv/dense": in_triton(_layer, "conv"),
    "conv/depthwise": in_triton(_layer, "conv", depthwise=True),
    "conv/transposed": in_triton(_layer, "conv", transposed=True),
}
