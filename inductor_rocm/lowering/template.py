"""Put a GEMM template into the graph."""

from __future__ import annotations

from collections.abc import Sequence

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.gemm.hip_candidate import hip_template
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.compat import hip_templates, ir
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.hip import HipGemmConfig
from inductor_rocm.lowering.product import Product
from inductor_rocm.templates import gemm, hip_gemm, triton_source


def launch(
    products: Sequence[Product], problem: GemmProblem, config: GemmConfig, chip: Chip
) -> list[ir.Node]:
    """Compute products of one `a`, all in memory, in one launch. Return their outputs."""
    products = [product.broadcast() for product in products]
    if isinstance(config, HipGemmConfig):
        return [_hip_call(product, problem, config, chip) for product in products]
    if config.split_k == 1:
        return _call(products, problem, config, chip, planes=[])
    dtype = STORAGE[problem.partial_sums(config.split_k)[0].dtype].torch
    bare = [Product(product.a, product.b, dtype) for product in products]
    partial_sums = _call(bare, problem, config, chip, planes=[config.split_k])
    return [
        ir.sum_of_planes(sums, _epilogue_operands(product), _epilogue(product), product.out_dtype)
        for sums, product in zip(partial_sums, products, strict=True)
    ]


def _call(
    products: Sequence[Product],
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    planes: list[int],
) -> list[ir.Node]:
    first, *siblings = products
    device = first.a.get_device()
    operands = [first.a, first.b]
    outputs = [ir.empty([*planes, *each.size], each.out_dtype, device) for each in siblings]
    for sibling, output in zip(siblings, outputs, strict=True):
        operands += [sibling.b, *_epilogue_operands(sibling), output]
    result = ir.template_call(
        ir.triton_template(gemm.NAME, triton_source(gemm.NAME), gemm.grid),
        operands=operands,
        written=outputs,
        epilogue_operands=_epilogue_operands(first),
        epilogue=_epilogue(first),
        size=[*planes, *first.size],
        dtype=first.out_dtype,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        constants=gemm.constants(problem, config, chip),
        compiler_options=config.compiler_options(),
    )
    return [result, *outputs]


def _hip_call(product: Product, problem: GemmProblem, config: HipGemmConfig, chip: Chip) -> ir.Node:
    operands = product.in_memory().inputs
    strides = {name: node.get_stride() for name, node in operands.items()}
    template = hip_template(
        problem,
        config,
        chip,
        hip_gemm.numbers(product.a.get_size(), product.size[-1], strides),
        cdiv=ir.ceiling_quotient,
        maximum=ir.maximum,
        alpha=product.alpha,
        beta=product.beta,
    )
    return hip_templates.template_call(
        template, operands=operands, size=product.size, dtype=product.out_dtype
    )


def _epilogue_operands(product: Product) -> list[ir.Node]:
    return [ir.in_memory(node) for node in product.epilogue_inputs.values()]


def _epilogue(product: Product) -> ir.Epilogue:
    return ir.scale_and_add(product.alpha, None if product.bias is None else product.beta)
