"""A convolution's part in a compile."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat import graphs, tape
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.errors import IgnoredOptionWarning
from inductor_rocm.ops.check import Check
from inductor_rocm.ops.conv import checks, library, lowering
from inductor_rocm.ops.conv.gradients import take_apart, weight_gradient
from inductor_rocm.ops.conv.reader import arithmetic
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.vendor.probe_worker import CONV, CONV_BACKWARD
from inductor_rocm.tuning.vendor.prober import Need

# ATen ops that may call MIOpen.
_CALLS_MIOPEN = re.compile(r"aten\.(?!.*attention)_?(convolution|miopen_|cudnn_)")
_CONVOLVES = re.compile(r"conv(_transpose)?\dd|convolution")


class Conv(Op):
    left_to_aten = {"convolution_backward": "no template competes for it here"}  # noqa: RUF012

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

    def library_need(self, node: Node, runtime: Runtime) -> Need | None:
        is_allowed = torch.backends.cudnn.enabled and not library.why_ruled_out(self.options)
        if not (is_allowed and _CONVOLVES.fullmatch(tape.name_of(node))):
            return None
        value = graphs.traced_value(node)
        # The backward graph has a time budget of its own.
        trains = value.requires_grad and self.options.time_budget is None
        routes = [CONV, *[CONV_BACKWARD] * trains]
        return Need(arithmetic(value.dtype, runtime.target.chip), routes)

    def upcoming(
        self, module: GraphModule, selector: Selector, runtime: Runtime
    ) -> Iterator[Problem]:
        if self.options.conv != "miopen" and runtime.has_triton:
            self.prepare(module, selector)
            yield from lowering.upcoming(runtime)

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        take_apart(module, functools.partial(library.keeps_backward, selector))

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        backward = {weight_gradient: functools.partial(lowering.lower_weight_gradient, selector)}
        return dict.fromkeys(compat.OPS, functools.partial(lowering.lower, selector)) | backward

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
        return checks.CHECKS
