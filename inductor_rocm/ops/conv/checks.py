"""What `inductor-rocm selftest` runs of the convolution."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from inductor_rocm.ops.check import Case, in_triton, randn, sized
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.verify import tolerance


def _layer(
    runtime: Runtime, *, group: int = 0, transposed: bool = False, trains: bool = False
) -> Case:
    """`group` is a group's number of channels, if there are several."""
    batch, channels, side = sized(runtime, (4, 128, 56), (1, 16, 11))
    sizes = (batch, channels, side, side), (channels, group or channels, 3, 3)
    x, weight = (randn(*size).contiguous(memory_format=torch.channels_last) for size in sizes)
    convolve = functools.partial(F.conv_transpose2d, stride=2) if transposed else F.conv2d
    convolve = functools.partial(convolve, padding=1, groups=channels // (group or channels))
    if trains:
        return Case(convolve, [x, weight], tolerance("fp16", batch * side * side), trains=True)
    return Case(
        lambda x, weight, bias: convolve(x, weight, bias).relu(),
        [x, weight, randn(channels)],
        tolerance("fp16", weight[0].numel()),
    )


CHECKS = {
    "conv/dense": in_triton(_layer, "conv"),
    "conv/depthwise": in_triton(_layer, "conv", group=1),
    "conv/small-groups": in_triton(_layer, "conv", group=4),
    "conv/transposed": in_triton(_layer, "conv", transposed=True),
    "conv/backward": in_triton(_layer, "conv", "conv_weights", trains=True),
    "conv/depthwise-backward": in_triton(_layer, "conv", "conv_weights", group=1, trains=True),
}
