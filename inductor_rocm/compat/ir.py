"""What a lowering may do with Inductor's IR. To a lowering, a tensor is an opaque `Node`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

Node = Any  # has get_size(), get_stride(), get_dtype() and get_device()
Expr = Any  # an integer or a sympy expression

_UNKNOWN_SIZE = 1024  # stands in for a size that depends on data
_LIBRARY_REASON = "inductor_rocm_library_reason"


def hint(size: Expr) -> int:
    """The value that a size had when the graph was traced. Asking adds no guard."""
    sizevars: Any = V.graph.sizevars
    estimate = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(estimate(sympy.sympify(size), fallback=_UNKNOWN_SIZE))


def is_constant(size: Expr) -> bool:
    return bool(V.graph.sizevars.simplify(sympy.sympify(size)).is_number)


def is_zero(size: Expr) -> bool:
    return V.graph.sizevars.statically_known_equals(size, 0)


def is_multiple_of(size: Expr, factor: int) -> bool:
    return V.graph.sizevars.statically_known_multiple_of(sympy.sympify(size), factor)


def in_memory(node: Node) -> Node:
    """Return `node` as strided memory with a settled layout, copying only if it is not that yet."""
    node = ir.ExternKernel.realize_input(node)
    # A kernel's pointer has its buffer's dtype, and a 0-d CPU input is passed by value.
    name = node.get_name()
    if node.get_dtype() != V.graph.get_dtype(name) or V.graph.is_unspec_arg(name):
        node = ir.ExternKernel.realize_input(ir.ExternKernel.copy_input(node))
    ir.as_storage_and_layout(node, freeze=True)
    return node


def is_aligned(node: Node, alignment: int) -> bool:
    """Whether the compiler will know that an in-memory node's first element is so aligned."""
    offset = node.get_layout().offset * node.get_dtype().itemsize
    return node.get_name() not in V.graph.unaligned_buffers and is_multiple_of(offset, alignment)


def broadcast(node: Node, size: Sequence[Expr]) -> Node:
    return lowering.expand(node, size)


def zeros(size: Sequence[Expr], like: Node) -> Node:
    return lowering.full(size, 0, dtype=like.get_dtype(), device=like.get_device())


def scaled(node: Node, factor: float) -> Node:
    return lowering.mul(node, factor)


def scale_and_add(alpha: float, beta: float) -> Callable[..., Any]:
    """Return the epilogue `alpha * accumulator + beta * bias`, in fp32. The bias is optional."""

    def times(value: Any, factor: float) -> Any:
        return value if factor == 1 else V.ops.mul(value, V.ops.constant(factor, torch.float32))

    def epilogue(accumulator: Any, bias: Any = None) -> Any:
        result = times(accumulator, alpha)
        return result if bias is None else V.ops.add(result, times(bias, beta))

    return epilogue


def current_fx_node() -> torch.fx.Node:
    return V.graph.current_node


def later_fx_nodes() -> list[torch.fx.Node]:
    current = V.graph.current_node
    return [node for node in current.graph.nodes if node > current]


def as_traced(node: Any, broadcast_to: Sequence[Expr] | None = None) -> Node:
    """Describe an FX node's value as it lay in memory when traced. It cannot be computed with."""
    value = node.meta["val"]
    size, stride = (
        convert_shape_to_inductor(value.size()),
        convert_shape_to_inductor(value.stride()),
    )
    if broadcast_to is not None:
        stride = [0 if length == 1 else step for length, step in zip(size, stride, strict=True)]
        size, stride = list(broadcast_to), [0] * (len(broadcast_to) - len(size)) + stride
    (offset,) = convert_shape_to_inductor([value.storage_offset()])
    layout = ir.FixedLayout(value.device, value.dtype, size, stride, offset)
    return ir.Buffer(name=node.name, layout=layout)


def library_call(stock: Callable[[], Node], reason: str) -> Node:
    """Lower the current op as Inductor does without tuning, and keep `reason` for the report."""
    V.graph.current_node.meta[_LIBRARY_REASON] = reason
    with config.patch(
        max_autotune=False, max_autotune_gemm=False, max_autotune_gemm_backends="ATEN"
    ):
        return stock()


def library_reason(node: torch.fx.Node) -> str | None:
    return node.meta.get(_LIBRARY_REASON)


class _Kernel(TritonTemplateKernel):
    @property
    def index_dtype(self) -> str:
        # Before torch 2.12 this looks at the output alone, so a large operand's dynamic sizes and
        # strides would be passed as 32-bit integers.
        wide = "INDEX_DTYPE : tl.constexpr = tl.int64" in self.defines
        return "tl.int64" if wide else "tl.int32"


class _Template(TritonTemplate):
    kernel_type = _Kernel


@functools.cache
def triton_template(name: str, source: str, grid: Callable[..., Any]) -> TritonTemplate:
    """Register a template. `grid(output_size, constants, cdiv, max)` gives its launch grid."""

    def symbolic_grid(*args: Any, cdiv: Any, max: Any) -> Any:
        *output_size, constants = args
        return grid(output_size, constants, cdiv, max)

    return _Template(name=f"rocm_{name}", grid=SymbolicGridFn(symbolic_grid), source=source)


def template_call(
    template: TritonTemplate,
    *,
    operands: Sequence[Node],
    epilogue_operands: Sequence[Node],
    epilogue: Callable[..., Any],
    size: Sequence[Expr],
    num_warps: int,
    num_stages: int,
    constants: Mapping[str, Any],
    compiler_options: Mapping[str, int],
) -> Node:
    """Add one instance of a template to the graph. Inductor may fuse more into its epilogue."""
    first = operands[0]
    choice = template.generate(
        input_nodes=(*epilogue_operands, *operands),
        layout=ir.FixedLayout(first.get_device(), first.get_dtype(), list(size)),
        num_stages=num_stages,
        num_warps=num_warps,
        prefix_args=len(epilogue_operands),
        epilogue_fn=epilogue,
        # torch 2.11 takes the AMD options from the constants, and later versions only from here.
        triton_meta={"backend_options": dict(compiler_options)} if compiler_options else None,
        **{**constants, **compiler_options},
    )
    return choice.output_node()
