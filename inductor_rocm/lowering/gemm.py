"""`mm`, `addmm`, `bmm` and `baddbmm`: our template, or the vendor library with a reason."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from inductor_rocm.autotune.problem import (
    ALIGNMENT_BYTES,
    DIVISORS,
    Dim,
    GemmProblem,
    Operand,
)
from inductor_rocm.compat import blas, ir, settings
from inductor_rocm.lowering.epilogue import library_surcharge
from inductor_rocm.lowering.selection import LibraryChoice, Selector
from inductor_rocm.templates import gemm, triton_source

aten = torch.ops.aten

PRODUCT_OPS = (aten.mm.default, aten.bmm.default)
BIASED_OPS = (aten.addmm.default, aten.baddbmm.default)
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def gemm_lowerings(selector: Selector) -> dict[Any, Callable[..., ir.Node]]:
    def product(stock: Callable[..., ir.Node], a: ir.Node, b: ir.Node, **kwargs: Any) -> ir.Node:
        return _lower(selector, functools.partial(stock, a, b, **kwargs), a, b)

    def biased(
        stock: Callable[..., ir.Node], bias: ir.Node, a: ir.Node, b: ir.Node, **kwargs: Any
    ) -> ir.Node:
        library = functools.partial(stock, bias, a, b, **kwargs)
        return _lower(selector, library, a, b, bias, kwargs.get("alpha", 1), kwargs.get("beta", 1))

    return dict.fromkeys(PRODUCT_OPS, product) | dict.fromkeys(BIASED_OPS, biased)


def _lower(
    selector: Selector,
    library: Callable[[], ir.Node],
    a: ir.Node,
    b: ir.Node,
    bias: ir.Node | None = None,
    alpha: Any = 1,
    beta: Any = 1,
) -> ir.Node:
    device = a.get_device()
    target = selector.target(device)
    if target is None:
        return library()
    if reason := _beyond_template([a, b] if bias is None else [a, b, bias], alpha, beta):
        return ir.library_call(library, reason)

    *batch, m, k = a.get_size()
    n = b.get_size()[-1]
    size = [*batch, m, n]
    # As in BLAS, a term whose factor is 0 is not read, so its NaNs do not spread.
    bias = None if bias is None or beta == 0 else ir.broadcast(bias, size)
    if alpha == 0 or any(map(ir.is_zero, [*size, k])):
        return ir.zeros(size, like=a) if bias is None else ir.scaled(bias, beta)

    a, b = ir.in_memory(a), ir.in_memory(b)
    bias = None if bias is None else ir.in_memory(bias)
    problem = _problem(a, b, bias)
    config = selector.select(
        problem,
        device,
        library_surcharge=library_surcharge(ir.current_fx_node(), problem, target),
        upcoming=_upcoming(device),
    )
    if isinstance(config, LibraryChoice):
        if config.library:
            library = functools.partial(blas.routed_call, config.library, a, b, bias, alpha, beta)
        return ir.library_call(library, config.reason)

    sizes = {"m": m, "n": n, "k": k}
    return ir.template_call(
        ir.triton_template(gemm.NAME, triton_source(gemm.NAME), gemm.grid),
        operands=[a, b],
        epilogue_operands=[] if bias is None else [bias],
        epilogue=ir.scale_and_add(alpha, beta),
        size=size,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        constants=gemm.constants(
            config,
            target.chip,
            rows=problem.m.value,
            batched=bool(batch),
            dtype=problem.dtype,
            divides=lambda block, axis: ir.is_multiple_of(sizes[axis], block),
        ),
        compiler_options=config.compiler_options(),
    )


def _beyond_template(operands: Sequence[ir.Node], alpha: Any, beta: Any) -> str | None:
    dtypes = {operand.get_dtype() for operand in operands}
    if len(dtypes) > 1 or len({operand.get_device() for operand in operands}) > 1:
        return "the operands differ in dtype or device"
    if not dtypes <= _DTYPES.keys():
        return f"the GEMM template takes fp16, bf16 and fp32, not {dtypes.pop()}"
    if not all(isinstance(factor, int | float) for factor in (alpha, beta)):
        return "alpha or beta is not a constant"
    return None


def _upcoming(device: torch.device) -> Iterator[GemmProblem]:
    """Predict the graph's later products from its traced strides, so that they are tuned together.

    Inductor sometimes lays a buffer out differently. Such a product is tuned when it is reached.
    """
    for node in ir.later_fx_nodes():
        if node.target not in PRODUCT_OPS + BIASED_OPS:
            continue
        *biases, a, b = operands = [ir.as_traced(argument) for argument in node.args]
        size = [*a.get_size()[:-1], b.get_size()[-1]]
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        if a.get_device() != device or _beyond_template(operands, alpha, beta):
            continue
        if alpha != 0 and not any(map(ir.is_zero, [*size, *a.get_size()])):
            bias = ir.as_traced(node.args[0], broadcast_to=size) if biases and beta != 0 else None
            yield _problem(a, b, bias)


def _problem(a: ir.Node, b: ir.Node, bias: ir.Node | None) -> GemmProblem:
    *batch, m, k = map(_dim, a.get_size())
    dtype = _DTYPES[a.get_dtype()]
    return GemmProblem(
        dtype="tf32" if dtype == "fp32" and settings.tf32_allowed() else dtype,
        batch=batch[0] if batch else None,
        m=m,
        n=_dim(b.get_size()[-1]),
        k=k,
        a=_operand(a),
        b=_operand(b),
        bias=None if bias is None else _operand(bias),
    )


def _operand(node: ir.Node) -> Operand:
    # The stride of an axis of length 1 is arbitrary, and must not make two problems of one.
    axes = zip(node.get_size(), node.get_stride(), strict=True)
    strides = tuple(_dim(0 if size == 1 else stride) for size, stride in axes)
    return Operand(strides, ir.is_aligned(node, ALIGNMENT_BYTES))


def _dim(size: ir.Expr) -> Dim:
    if ir.is_constant(size):
        return Dim(ir.hint(size))
    divisor = next(d for d in DIVISORS if d == 1 or ir.is_multiple_of(size, d))
    return Dim(max(ir.hint(size), divisor), divisor)  # an empty example would be nothing to time
