"""A convolution's part in a compile, and what `inductor-rocm selftest` runs of it."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.errors import IgnoredOptionWarning
from inductor_rocm.ops.check import Case, Check, in_triton, randn, sized
from inductor_rocm.ops.conv import library, lowering
from inductor_rocm.ops.conv.gradients import spare_the_library
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.verify import tolerance

# ATen ops that may call MIOpen in a forward pass.
_CALLS_MIOPEN = re.compile(r"aten\.(?!.*(backward|attention))_?(convolution|miopen_|cudnn_)")


class Conv(Op):
    left_to_aten = {"convolution_backward": "the convolution template has no backward pass"}  # noqa: RUF012

    def inductor_options(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Where the template computes every convolution, keep images in the format it likes."""
        # Inductor fails to order the symbolic strides of what it saves for the backward pass.
        is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        if "layout_optimization" in self.options.inductor or (is_dynamic and trains):
            return {}
        return compat.channels_last_patches() if library.why_ruled_out(self.options) else {}

    def switches(self) -> object:
        return compat.library_switches()

    def tracing(self, *_: Any) -> contextlib.AbstractContextManager[object]:
        is_ruled_out = library.why_ruled_out(self.options)
        return compat.never_folded() if is_ruled_out else contextlib.nullcontext()

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        spare_the_library(module, functools.partial(library.works, selector, backward=True))

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return dict.fromkeys(compat.OPS, functools.partial(lowering.lower, selector))

    def review(self, library_calls: Sequence[str]) -> None:
        remaining = sorted(set(filter(_CALLS_MIOPEN.match, library_calls)))
        if remaining and self.options.conv == "templates":
            warnings.warn(
                f"conv='templates' leaves {', '.join(remaining)} to ATen, which may call MIOpen. "
                "`inductor_rocm.explain` gives the reason. To rule MIOpen out there too, set "
                "`torch.backends.cudnn.enabled = False`.",
                IgnoredOptionWarning,
                stacklevel=1,
            )

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return CHECKS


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
