"""What a lowering may do with Inductor's IR. To a lowering, a tensor is an opaque `Node`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.pattern_matcher import is_mutation_op
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V, ops
from torch._ops import HigherOrderOperator
from torch.utils._sympy.functions import FloorDiv, Max

from inductor_rocm.compat import gpu
from inductor_rocm.compat.graphs import leave_reason

Node = Any  # has get_size(), get_stride(), get_dtype() and get_device()
Expr = Any  # an integer or a sympy expression
Epilogue = Callable[..., Any]  # from one element of each operand to one of the result

_UNKNOWN_SIZE = 1024  # stands in for a size that depends on data
MOST_UNROLLED_PLANES = 32

# These serve as they are.
maximum: Callable[[Expr, Expr], Expr] = Max
copy: Callable[[Node], Node] = ir.ExternKernel.copy_input
broadcast: Callable[[Node, Sequence[Expr]], Node] = lowering.expand
added: Callable[[Node, Node], Node] = lowering.add
converted: Callable[[Node, torch.dtype], Node] = lowering.to_dtype


def hint(size: Expr) -> int:
    """The value that a size had when the graph was traced. Asking adds no guard."""
    sizevars: Any = V.graph.sizevars
    estimate = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(estimate(sympy.sympify(size), fallback=_UNKNOWN_SIZE))


def is_tensor(value: object) -> bool:
    return isinstance(value, ir.TensorBox)


def is_constant(size: Expr) -> bool:
    return bool(V.graph.sizevars.simplify(sympy.sympify(size)).is_number)


def is_zero(size: Expr) -> bool:
    return V.graph.sizevars.statically_known_equals(size, 0)


def same_size(one: Sequence[Expr], other: Sequence[Expr]) -> bool:
    return V.graph.sizevars.statically_known_list_equals(list(one), list(other))


def guard_same_size(one: Sequence[Expr], other: Sequence[Expr]) -> bool:
    """Dynamic sizes that are equal now must stay so, or the graph is compiled again."""
    equal = map(V.graph.sizevars.guard_or_false, map(sympy.Eq, one, other))
    return len(one) == len(other) and all(equal)


def is_multiple_of(size: Expr, factor: int) -> bool:
    return V.graph.sizevars.statically_known_multiple_of(sympy.sympify(size), factor)


def ceiling_quotient(size: Expr, divisor: Expr) -> Expr:
    return FloorDiv(sympy.sympify(size + divisor - 1), sympy.sympify(divisor))


def product(sizes: Sequence[Expr]) -> Expr:
    return sympy.prod(sizes, start=sympy.S.One)


def in_memory(node: Node) -> Node:
    """Return `node` as strided memory with a settled layout, copying only if it is not that yet."""
    node = ir.ExternKernel.realize_input(node)
    # A kernel's pointer has its buffer's dtype, and a 0-d CPU input is passed by value.
    name = node.get_name()
    if node.get_dtype() != V.graph.get_dtype(name) or V.graph.is_unspec_arg(name):
        node = ir.ExternKernel.realize_input(ir.ExternKernel.copy_input(node))
    ir.as_storage_and_layout(node, freeze=True)
    return node if isinstance(node, ir.TensorBox) else ir.TensorBox(node)


def contiguous(node: Node) -> Node:
    return in_memory(ir.ExternKernel.require_contiguous(node))


def strided(node: Node, strides: Sequence[int]) -> Node:
    """Return `node` in memory with these strides. It may be its buffer's bits as another dtype."""
    node = ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(node), strides)
    if V.graph.is_unspec_arg(node.get_name()):
        return in_memory(node)
    ir.as_storage_and_layout(node, freeze=True)
    return node if isinstance(node, ir.TensorBox) else ir.TensorBox(node)


def run_of(node: Node, start: int, length: int) -> Node:
    """A part of the memory from a node's first element on, in the dtype of its buffer."""
    storage, layout = ir.as_storage_and_layout(node, freeze=True)
    dtype = V.graph.get_dtype(node.get_name())
    run = ir.FixedLayout(
        layout.device, dtype, [sympy.Integer(length)], [sympy.S.One], layout.offset + start
    )
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=run))


def is_aligned(node: Node, alignment: int) -> bool:
    """Whether the compiler will know that an in-memory node's first element is so aligned."""
    # A part of a concatenation is a buffer of its own, whose layout does not show where it starts.
    stored = getattr(V.graph.name_to_buffer.get(node.get_name()), "layout", None)
    if isinstance(stored, ir.NonOwningLayout) and not stored.maybe_guard_aligned():
        return False
    offset = node.get_layout().offset * node.get_dtype().itemsize
    return node.get_name() not in V.graph.unaligned_buffers and is_multiple_of(offset, alignment)


def permuted(node: Node, axes: Sequence[int]) -> Node:
    return lowering.permute(node, list(axes))


def transposed(matrix: Node) -> Node:
    return permuted(matrix, [1, 0])


def reshaped(node: Node, size: Sequence[Expr]) -> Node:
    return lowering.view(node, list(size))


def first_rows(matrix: Node, count: Expr) -> Node:
    return lowering.slice_(matrix, 0, 0, count, clamp=False)


def corner(matrix: Node, size: Sequence[Expr]) -> Node:
    """A copy, which Inductor fuses away if it can. A view would show its strides to the model."""
    for axis, length in enumerate(size):
        matrix = lowering.slice_(matrix, axis, 0, length, clamp=False)
    return lowering.clone(matrix)


def columns(matrix: Node, which: range) -> Node:
    """A view of a matrix that is in memory, or is only `described`."""
    return lowering.slice_(matrix, 1, which.start, which[-1] + 1, which.step, clamp=False)


def cut_into_columns(matrix: Node, widths: Sequence[Expr]) -> list[Node]:
    """Copies, as from `corner`."""
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [lowering.clone(lowering.slice_(matrix, 1, *each, clamp=False)) for each in ends]


def padded(node: Node, more: Sequence[int]) -> Node:
    """With so many zeros at the end of each axis."""
    return lowering.constant_pad_nd(node, [n for count in reversed(more) for n in (0, count)], 0)


def empty(size: Sequence[Expr], dtype: torch.dtype, device: torch.device) -> Node:
    return in_memory(lowering.empty_strided(list(size), None, dtype=dtype, device=device))


def placeholder(size: Sequence[Expr], dtype: torch.dtype, device: torch.device) -> Node:
    """A buffer that nothing computes. Reading it is a load, where `empty` gives a constant."""
    storage, layout = ir.as_storage_and_layout(empty(size, dtype, device))
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


def constant(make: Callable[[torch.device], torch.Tensor], device: torch.device) -> Node:
    """A tensor that is kept with the compiled graph."""
    with gpu.real_tensors():
        return V.graph.add_tensor_constant(make(device))


def zeros(size: Sequence[Expr], dtype: torch.dtype, device: torch.device) -> Node:
    return lowering.full(size, 0, dtype=dtype, device=device)


def scaled(node: Node, factor: Node | Expr, dtype: torch.dtype) -> Node:
    return lowering.to_dtype(lowering.mul(node, factor), dtype)


def summed_products(a: Node, b: Node) -> Node:
    """`a @ b` as a reduction. The terms are never stored."""
    return lowering.sum_(lowering.mul(lowering.unsqueeze(a, -1), lowering.unsqueeze(b, -3)), [-2])


def row_by_row_products(a: Node, b: Node) -> Node:
    """`a @ b` in fp32, for a few rows. Each term's weight is computed where it is used."""
    (m, k), n = a.get_size(), b.get_size()[1]
    load_a, load_b = a.make_loader(), b.make_loader()

    def term(index: Sequence[Expr], inner: Sequence[Expr]) -> Any:
        factors = load_a([index[1], inner[0]]), load_b([inner[0], index[0]])
        return ops.mul(*(ops.to_dtype(each, torch.float32) for each in factors))

    sums = ir.Reduction.create(
        a.get_device(), torch.float32, torch.float32, term, [n, m], [k], "sum"
    )
    sums.realize()
    return transposed(sums)


def scale_and_add(alpha: float, beta: float | None) -> Epilogue:
    """Return the epilogue `alpha * sums * scales + beta * bias`, in fp32.

    It takes the sums, any scales, and the bias unless `beta` is None.
    """

    def times(value: Any, factor: float) -> Any:
        return value if factor == 1 else V.ops.mul(value, V.ops.constant(factor, torch.float32))

    def epilogue(sums: Any, *operands: Any) -> Any:
        scales = operands if beta is None else operands[:-1]
        result = functools.reduce(V.ops.mul, scales, times(sums, alpha))
        return result if beta is None else V.ops.add(result, times(operands[-1], beta))

    return epilogue


def sum_of_planes(
    planes: Node, operands: Sequence[Node], epilogue: Epilogue, dtype: torch.dtype
) -> Node:
    """Add `planes[0]`, `planes[1]` and so on in that order, and apply `epilogue`.

    The result is elementwise, so Inductor fuses it with what uses it. Many planes are a reduction.
    """
    if planes.get_size()[0] > MOST_UNROLLED_PLANES:
        planes = lowering.sum_(planes, [0], keepdims=True)
    count, *size = planes.get_size()
    load_plane, loads = planes.make_loader(), [node.make_loader() for node in operands]

    def element(index: Sequence[Expr]) -> Any:
        terms = (load_plane([sympy.Integer(plane), *index]) for plane in range(int(count)))
        values = [functools.reduce(ops.add, terms)]
        values += [ops.to_dtype(load(index), torch.float32) for load in loads]
        return ops.to_dtype(epilogue(*(value.value for value in values)), dtype)

    result = ir.Pointwise.create(
        device=planes.get_device(), dtype=dtype, inner_fn=element, ranges=size
    )
    result.realize()  # a consumer that broadcasts it would otherwise add the planes many times
    return result


def after(node: Node, earlier: Sequence[Node]) -> Node:
    """A copy, whose kernel waits for `earlier`. It reads an element of each, to no effect."""
    load, others = node.make_loader(), [(in_memory(x).make_loader(), x.get_size()) for x in earlier]

    def element(index: Sequence[Expr]) -> Any:
        value = load(index)
        for load_other, size in others:
            value = ops.where(ops.isnan(load_other([sympy.S.Zero] * len(size))), value, value)
        return value

    result = ir.Pointwise.create(
        device=node.get_device(), dtype=node.get_dtype(), inner_fn=element, ranges=node.get_size()
    )
    result.realize()
    return result


def overwritten(old: Node, new: Node) -> Node:
    """Have the kernel of `new` write over `old`, which it reads only where it writes."""
    buffer = new.data.data
    buffer.layout, buffer.takes_epilogue = ir.MutationLayoutSHOULDREMOVE(old), False
    return old


def current_fx_node() -> torch.fx.Node:
    return V.graph.current_node


def later_fx_nodes(start: torch.fx.Node) -> Iterator[torch.fx.Node]:
    node = start
    while (node := node.next).op != "root":
        yield node


def may_write(node: torch.fx.Node) -> bool:
    """Whether an op may change a tensor. Later nodes may then read it by its old name."""
    return is_mutation_op(node) or isinstance(node.target, HigherOrderOperator)


def is_written_between(first: torch.fx.Node, last: torch.fx.Node) -> bool:
    return any(map(may_write, itertools.takewhile(last.__gt__, later_fx_nodes(first))))


def lowered_lazily(nodes: Sequence[torch.fx.Node], values: dict[torch.fx.Node, Any]) -> Node | None:
    """Lower ops out of turn, and return the last result, unless that would need a kernel."""
    count = len(V.graph.operations)
    for node in nodes:
        if node.target not in lowering.lowerings or node.target in lowering.fallbacks:
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        with V.graph.set_current_node(node), V.set_current_node(node):
            values[node] = V.graph.call_function(cast(Any, node.target), args, kwargs)
    return values[nodes[-1]] if len(V.graph.operations) == count else None


def settle(node: torch.fx.Node, value: Node) -> None:
    """Give a later op of the graph this result, in place of lowering it."""
    lower_with(node, lambda *args, **kwargs: value)


def lower_with(node: torch.fx.Node, function: Callable[..., Node]) -> None:
    """Give a later op of the graph a lowering of its own."""

    def settled(*args: Any, **kwargs: Any) -> Node:
        return function(*args, **kwargs)

    settled._inductor_lowering_function = True  # type: ignore[attr-defined]
    node.target = settled


def store_result(node: torch.fx.Node) -> None:
    """Have an op's result computed once. Inductor would compute a cheap one in each user."""
    if isinstance(lowered := V.graph.env.get(node), ir.TensorBox):
        lowered.realize()
    node.meta["inductor_realize_to_strides"] = True


def by_aten(op: Any, *args: Any) -> Node:
    """Add a call of an op with one result, whatever lowering Inductor has for it."""
    return ir.TensorBox.create(ir.FallbackKernel.create(op, *args))


def call_in_place(op: Any, *args: Any) -> None:
    """Add a call of a custom op that returns nothing, and writes to some of its arguments."""
    ir.FallbackKernel.create(op, *args)


def placement(node: torch.fx.Node) -> tuple[int, int | None]:
    """The stream that an op runs on, and the memory pool of its result."""
    custom = node.meta.get("custom", {})
    return custom.get("stream", 0), custom.get("mempool")


def as_traced(node: torch.fx.Node) -> Node | Expr:
    """Describe an FX node's value as it lay in memory when traced. It cannot be computed with."""
    value = node.meta["val"]
    if not torch.is_tensor(value):
        return value
    return described(
        node.name, value.device, value.dtype, value.size(), value.stride(), value.storage_offset()
    )


def described(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    size: Sequence[Any],
    stride: Sequence[Any],
    offset: Any = 0,
) -> Node:
    """A tensor that is in no graph, for code that only asks how it lies in memory."""
    size, stride, (offset,) = map(convert_shape_to_inductor, (size, stride, [offset]))
    layout = ir.FixedLayout(device, dtype, size, stride, offset)
    return ir.TensorBox.create(ir.Buffer(name=name, layout=layout))


def library_call(stock: Callable[[], Node], reason: str) -> Node:
    """Lower the current op as Inductor does without tuning, and keep `reason` for the report."""
    leave_reason(V.graph.current_node, reason)
    with config.patch(
        max_autotune=False, max_autotune_gemm=False, max_autotune_gemm_backends="ATEN"
    ):
        return stock()
