"""The launch that computes a GEMM in HIP."""

from __future__ import annotations

import math

from inductor_rocm import templates
from inductor_rocm.codegen.template import HipTemplate
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.heuristics.gemm.vector import VectorConfig
from inductor_rocm.ops.gemm.launches import NAME, grid, tile_constants
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.tuning.launch import HipLaunch, Measure
from inductor_rocm.tuning.standalone import measured
from inductor_rocm.tuning.tensors import Tensor

_BODY = "gemm/gemm.hip.jinja"
# The main loops, each with its header.
_LOOPS = {"tiled": "gemm/tiled.h", "few_row": "gemm/few_rows.h", "vector": "gemm/vector.h"}
_TYPES = {"fp16": "half", "bf16": "bfloat16", "fp32": "float"}
_QUAD = 4  # the neighbours that a lane of the fp32 kernel holds
_WIDTHS = (8, 4, 2, 1)  # of an access, in elements
_AXES = {"a": "mk", "b": "kn", "bias": "mn"}
_REPORTED = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "group_m", "xcds")


def takes(problem: GemmProblem) -> bool:
    is_plain = problem.routable and not (problem.siblings or problem.thin)
    return problem.dtype in _TYPES and is_plain and not (problem.bias and problem.bias.dtype)


def sources(problem: GemmProblem) -> list[str]:
    """The text of the kernels that may compute it."""
    included = "".join(f'#include "{name}"\n' for name in _LOOPS.values())
    return [templates.text(_BODY), templates.with_headers(included)] if takes(problem) else []


def hip_launch(problem: GemmProblem, config: HipGemmConfig, chip: Chip) -> HipLaunch:
    """Dynamic sizes and strides are the kernel's parameters, and the others are constants."""
    tensors = problem.tensors()
    operands, batch = [name for name in _AXES if name in tensors], ["batch"] * bool(problem.batch)
    measures = {"m": Measure("a", -2), "n": Measure("b", -1), "k": Measure("a", -1)}
    measures |= {"batches": Measure("a", 0)} if batch else {}
    for name in operands:
        axes = enumerate([*batch, *_AXES[name]])
        measures |= {f"{name}_{axis}": Measure(name, at, is_stride=True) for at, axis in axes}
    dims = {name: measured(each, tensors) for name, each in measures.items()}
    loop = _loop(config)
    held = {"tiled": 16 * 16 // chip.wave_size, "few_row": config.block_n, "vector": _QUAD}[loop]
    template = HipTemplate(
        name=NAME,
        config={name: getattr(config, name) for name in _REPORTED},
        threads=config.num_warps * chip.wave_size,
        headers=[_LOOPS[loop]],
        max_width=store_width(problem, held),
        has_few_sums=loop == "few_row",
        body=body(problem, config, {name: d.value for name, d in dims.items() if not d.dynamic}),
    )
    return HipLaunch(
        template=template,
        constants=tile_constants(config) | {"BATCHED": bool(batch)},
        grid=grid,
        arguments=operands,
        scalars={name: measures[name] for name, dim in dims.items() if dim.dynamic},
        output="out",
    )


def _loop(config: HipGemmConfig) -> str:
    if isinstance(config, VectorConfig):
        return "vector"
    return "tiled" if config.uses_matrix_unit else "few_row"


def store_width(problem: GemmProblem, held: int) -> int:
    """How many of the `held` neighbours that a lane has may be stored at once."""
    return next(n for n in _WIDTHS if n <= held and problem.n.is_multiple_of(n))


def settings(config: HipGemmConfig) -> dict[str, int]:
    """The members of the kernel's class `Config`."""
    sizes = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
    if _loop(config) == "few_row":
        return sizes | {"WAVES": config.num_warps, "STAGES": config.num_stages}
    sizes |= {"BLOCK_K": config.block_k, "BUFFERS": config.num_stages}
    sizes |= {"WAVES_M": config.waves_m, "WAVES_N": config.num_warps // config.waves_m}
    return sizes | {"GROUP_M": config.group_m, "XCDS": config.xcds}


def body(problem: GemmProblem, config: HipGemmConfig, constants: dict[str, int]) -> str:
    tensors, along_k = problem.tensors(), (problem.layout[0] == "r", problem.layout[1] == "c")
    return templates.parsed(templates.text(_BODY)).render(
        T=_TYPES[problem.dtype],
        constants=constants,
        settings=settings(config),
        main_loop=_loop(config),
        a_along_k=along_k[0],
        b_along_k=along_k[1],
        a_width=load_width(tensors["a"], -1 if along_k[0] else -2),
        b_width=load_width(tensors["b"], -2 if along_k[1] else -1),
        batched=problem.batch is not None,
        operands=tensors,
        alpha=factor(problem.alpha),
        beta=factor(problem.beta),
    )


def load_width(tensor: Tensor, axis: int) -> int:
    """How many neighbours along `axis` are sure to be contiguous, aligned and all in bounds."""
    others = list(tensor.strides)
    step = others.pop(axis)
    if not tensor.aligned or step.dynamic or step.value != 1:
        return 1
    lengths = [tensor.shape[axis], *others]
    return next(width for width in _WIDTHS if all(dim.is_multiple_of(width) for dim in lengths))


def factor(value: float) -> str:
    """C++ that multiplies what follows it by `value`."""
    if value == 1:
        return ""
    if math.isfinite(value):
        return f"float({float(value)!r}) * "
    return "not_a_number() * " if math.isnan(value) else f"{'-' * (value < 0)}infinity() * "
