"""Lower a convolution to our template, or to the vendor library with a reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat import ir, settings
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.conv import library
from inductor_rocm.ops.conv.problem import Axis, ConvProblem
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.ops.epilogues import copying_seconds, epilogue_seconds
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import FLOATS, NAMES
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, dim_of


@dataclass(frozen=True)
class Convolution:
    """A call of `aten.convolution`, read into the problem that the tuner knows."""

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
        dtype = NAMES[self.x.get_dtype()]
        return ConvProblem(
            dtype="tf32" if dtype == "fp32" and _may_round(chip) else dtype,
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


def _may_round(chip: Chip) -> bool:
    """PyTorch lets convolutions use tf32 by default, but MIOpen long ignored that.

    So on AMD chips we wait until the user has allowed it for products too.
    """
    return compat.library_may_round() and (chip.backend != "hip" or settings.tf32_allowed())


def lower(selector: Selector, stock: Callable[..., ir.Node], *args: Any) -> ir.Node:
    as_stock, device = functools.partial(stock, *args), args[0].get_device()
    if (runtime := selector.runtime(device)) is None:
        return as_stock()
    node, target = ir.current_fx_node(), runtime.target
    call = Convolution.read(node, args)
    if reason := call.beyond_template():
        return ir.library_call(as_stock, reason)
    if call.is_empty:
        return ir.zeros(call.size, call.x.get_dtype(), device)
    problem = call.problem(target.chip)
    if selector.options.conv == "miopen" and library.works(selector, problem.dtype, device):
        return ir.library_call(as_stock, "conv='miopen'")
    if _goes_to_gemm(problem):
        return ir.library_call(as_stock, "conv_1x1_as_mm is set")
    task, copied = ConvTask(problem, runtime, selector.options), "xw" * problem.packs
    saved = epilogue_seconds(node, problem, target, adds_bias=problem.bias)
    lost = copying_seconds((problem.tensors()[name].dense_bytes for name in copied), target)
    choice = selector.select(
        task, library_surcharge=saved - lost, upcoming=_upcoming(node, runtime)
    )
    if isinstance(choice, LibraryChoice):
        copies = "; the template would also copy its operands to channels-last" * problem.packs
        return ir.library_call(as_stock, choice.reason + copies)

    tensors = {"out": Blank(call.size, call.x.get_dtype())}
    if call.bias is not None:
        shape = [problem.out_channels if axis == 1 else 1 for axis in range(len(call.size))]
        tensors["bias"] = ir.broadcast(ir.reshaped(ir.in_memory(call.bias), shape), call.size)
    tensors["x"] = _input(call.x, problem)
    tensors["w"] = compat.laid_out(call.weight, problem.memory_orders()["w"])
    return launch(selector, task, choice, tensors)["out"]


def _goes_to_gemm(problem: ConvProblem) -> bool:
    is_matmul = problem.is_pointwise and all(axis.dilation == 1 for axis in problem.axes)
    return is_matmul and problem.groups == 1 and compat.wants_pointwise_as_product()


def _upcoming(node: torch.fx.Node, runtime: Runtime) -> Iterator[ConvProblem]:
    """Predict the problems that the graph will ask for, so that they are tuned together."""
    for later in ir.later_fx_nodes(node):
        call = Convolution.read(later) if later.target in compat.OPS else None
        is_here = call is not None and runtime.serves(call.x.get_device())
        if call and is_here and not (call.beyond_template() or call.is_empty):
            problem = call.problem(runtime.target.chip)
            if not _goes_to_gemm(problem):
                yield problem


def _input(x: ir.Node, problem: ConvProblem) -> ir.Node:
    """A view is read in place, unless its loads would be narrower than those that were tuned."""
    order = problem.memory_orders()["x"]
    x = compat.laid_out(x, order)
    if problem.is_direct or order[-1] != 1:
        return x
    run = math.gcd(problem.group_in, ALIGNMENT_BYTES // x.get_dtype().itemsize)
    strides = {
        axis: x.get_stride()[axis] for axis in order if not ir.same_size([x.get_size()[axis]], [1])
    }
    is_dense = ir.same_size([strides.pop(1, 1)], [1]) and ir.is_aligned(x, ALIGNMENT_BYTES)
    is_wide = is_dense and all(ir.is_multiple_of(stride, run) for stride in strides.values())
    return x if is_wide or run == 1 else compat.laid_out(x, order, copy=True)
