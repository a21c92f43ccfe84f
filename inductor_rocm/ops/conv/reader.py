"""A call of `aten.convolution`, read into the problem that the tuner knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat import ir, settings
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.ops.conv.reference import Axis
from inductor_rocm.tuning.dtypes import FLOATS, NAMES
from inductor_rocm.tuning.tensors import dim_of


@dataclass(frozen=True)
class Convolution:
    x: ir.Node
    weight: ir.Node
    bias: ir.Node | None
    traced: ir.Node  # the output, as it lay in memory when the graph was traced
    axes: tuple[Axis, ...]
    transposed: bool
    groups: int

    @classmethod
    def read(cls, node: torch.fx.Node, args: Sequence[ir.Node] | None = None) -> Convolution:
        """Without its lowered `args`, the operands only describe what was traced."""
        given: Any = args or torch.fx.map_arg(node.args, ir.as_traced)
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = given[:9]
        _, _, *kernel = compat.fixed(weight.get_size())
        # One number may stand for every axis.
        settings = [
            (compat.fixed(each) or [0]) * len(kernel)
            for each in (stride, padding, dilation, output_padding if transposed else [0])
        ]
        axes = tuple(map(Axis, kernel, *settings))
        return cls(x, weight, bias, ir.as_traced(node), axes, transposed, *compat.fixed([groups]))

    @property
    def size(self) -> list[ir.Expr]:
        return list(self.traced.get_size())

    @property
    def is_empty(self) -> bool:
        return any(map(ir.is_zero, self.size))

    def beyond_template(self) -> str | None:
        """Say why the template cannot compute it, if that is so."""
        operands = [each for each in (self.x, self.weight, self.bias) if each is not None]
        if len({(each.get_device(), each.get_dtype()) for each in operands}) > 1:
            return "the operands differ in their dtype or device"
        if NAMES.get(self.x.get_dtype()) not in FLOATS:
            return f"the convolution template does not take {self.x.get_dtype()}"
        if len(self.x.get_size()) != len(self.axes) + 2:
            return "the input has no batch axis"
        if not self.is_empty and any(map(ir.is_zero, self.x.get_size())):
            return "the input is empty, and the output is not"
        return None

    def problem(self, chip: Chip) -> ConvProblem:
        batch, _, *image = map(dim_of, self.x.get_size())
        outer, inner, *_ = compat.fixed(self.weight.get_size())
        channels = (outer, inner * self.groups)
        in_channels, out_channels = channels if self.transposed else channels[::-1]
        return ConvProblem(
            dtype=arithmetic(self.x.get_dtype(), chip),
            batch=batch,
            image=tuple(image),
            in_channels=in_channels,
            out_channels=out_channels,
            axes=self.axes,
            groups=self.groups,
            transposed=self.transposed,
            bias=self.bias is not None,
            channels_last=self._is_channels_last(),
        )

    def _is_channels_last(self) -> bool:
        if len(self.axes) == 2 and compat.chains_channels_last():
            return True
        # An output with one channel or one pixel is in both formats, and then the input decides.
        for node in (self.traced, self.x):
            size, stride = (
                [ir.hint(number) for number in numbers or ()]
                for numbers in (node.get_size(), node.maybe_get_stride())
            )
            if stride and size[1] > 1 and max(size[2:]) > 1:
                return stride[1] == 1
        return False


def arithmetic(dtype: torch.dtype, chip: Chip) -> str:
    """PyTorch lets convolutions use tf32 by default, but MIOpen long ignored that.

    So on AMD chips we wait until the user has allowed it for products too.
    """
    may_round = compat.library_may_round() and (chip.backend != "hip" or settings.tf32_allowed())
    return "tf32" if dtype == torch.float32 and may_round else NAMES[dtype]
