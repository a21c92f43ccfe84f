"""Hand-written HIP kernels with many outputs, in Inductor's graph.

An output has no layout until the graph is lowered, so Inductor may make it a part of a `cat`. The
kernels are written after that, for wherever each tensor has come to lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir, metrics
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from inductor_rocm.codegen.fuser.fuser import define, definition_key
from inductor_rocm.codegen.inductor.indexing import in_python, plain_size
from inductor_rocm.compat.ir import Expr, Node, is_aligned
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.runtime.hip.source import KernelSource

_ALIGNMENT = 16


@dataclass(frozen=True)
class Placed:
    """A tensor in memory. Its numbers are integers wherever they are constant."""

    buffer: str
    is_buffer_aligned: bool  # to 16 bytes
    dtype: torch.dtype
    size: Sequence[Expr]
    stride: Sequence[Expr]
    offset: Expr


@dataclass(frozen=True)
class Output:
    traced: torch.Tensor  # it gives the device, the type and the size
    is_contiguous: bool  # otherwise the kernel takes any strides


@dataclass(frozen=True)
class PlacedLaunch:
    source: KernelSource
    groups: Expr
    arguments: Sequence[str | Expr]  # a buffer's name, or a number


# From the inputs and the outputs.
Writer = Callable[[Sequence[Placed], Sequence[Placed]], Sequence[PlacedLaunch]]


def hip_call(
    inputs: Sequence[Node], outputs: Sequence[Output], write: Writer, runtime: Runtime
) -> list[Node]:
    """Add a call to the graph, and return its outputs. `inputs` are in memory, and only read."""
    layouts = [
        (ir.FixedLayout if output.is_contiguous else ir.FlexibleLayout)(
            output.traced.device,
            output.traced.dtype,
            convert_shape_to_inductor(output.traced.shape),
        )
        for output in outputs
    ]
    call = _HipCall(inputs, layouts, write, runtime)
    return [ir.TensorBox.create(buffer) for buffer in call.get_outputs()]


def guarded_by_dynamo() -> set[str]:
    """The inputs of these calls, whose sizes a generated module need not check a second time.

    For dozens of tables, that would take a quarter of a call's time on the host.
    """
    if V.graph.is_backward:  # Dynamo does not see its inputs
        return set()
    calls = (op for op in V.graph.operations if isinstance(op, _HipCall))
    return {node.get_name() for call in calls for node in call.inputs}  # type: ignore[union-attr]


def plain(number: Expr) -> Expr:
    """An integer if the number is constant."""
    number = sympy.sympify(number)
    number = number if number.is_number else plain_size(number)
    return int(number) if number.is_number else number


class _HipCall(ir.ExternKernel):
    """To Inductor, an operation is also its own first output."""

    def __init__(
        self, inputs: Sequence[Node], layouts: Sequence[Any], write: Writer, runtime: Runtime
    ) -> None:
        super().__init__(None, layouts[0], self.unwrap_storage(inputs))
        self._write, self._runtime = write, runtime
        self.name = V.graph.register_buffer(self)
        self._further = [_FurtherOutput(layout, self) for layout in layouts[1:]]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[Any]:
        return [self, *self._further]

    def should_allocate(self) -> bool:
        return True

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        symbols = super().get_free_symbol_uses(unbacked_only).copy()
        for tensor in (*self.inputs, *self.get_outputs()):
            symbols |= tensor.get_layout().get_free_symbol_uses(unbacked_only)  # type: ignore[union-attr]
        return symbols

    def codegen(self, wrapper: Any) -> None:
        for output in self.get_outputs():  # the kernel also writes those that nothing reads
            V.graph.removed_buffers.discard(output.get_name())
            wrapper.codegen_allocation(output)
        inputs = [_place(node) for node in self.inputs]
        # The parts of a `cat` share its pointer, which saves the kernel an argument for each.
        outputs = [_place(getattr(node.layout, "view", node)) for node in self.get_outputs()]
        for launch in self._write(inputs, outputs):
            arguments = [
                each if isinstance(each, str) else in_python(each) for each in launch.arguments
            ]
            grid = f"({in_python(launch.groups)}, 1, 1)"
            name = self._define(launch.source, wrapper)
            wrapper.generate_kernel_call(name, [grid, *arguments], device=self.get_device())
            metrics.generated_kernel_count += 1

    def _define(self, source: KernelSource, wrapper: Any) -> str:
        key = definition_key(source, self._runtime)
        if key not in wrapper.src_to_kernel:
            wrapper.src_to_kernel[key] = f"{source.name}_{wrapper.next_kernel_suffix()}"
            define(wrapper, wrapper.src_to_kernel[key], source, self._runtime)
        return wrapper.src_to_kernel[key]


class _FurtherOutput(ir.InputsKernel):
    """Only a buffer. Its base class is one that Inductor knows to be in memory."""

    def __init__(self, layout: Any, call: _HipCall) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self._call = call
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Any:
        return self._call

    def get_operation_name(self) -> str:
        return self._call.get_operation_name()

    def should_allocate(self) -> bool:
        return True

    def decide_layout(self) -> None:
        self.freeze_layout()


def _place(node: Any) -> Placed:
    name, layout = node.get_name(), node.get_layout()
    whole = node.data if isinstance(node, ir.ReinterpretView) else node
    return Placed(
        buffer=V.graph.scheduler.mutation_real_name.get(name, name),
        is_buffer_aligned=is_aligned(whole, _ALIGNMENT),
        dtype=layout.dtype,
        size=[plain(size) for size in layout.size],
        stride=[plain(stride) for stride in layout.stride],
        offset=plain(layout.offset),
    )
