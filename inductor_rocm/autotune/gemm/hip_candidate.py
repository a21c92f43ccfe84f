"""A HIP GEMM for one problem and config: as a template for a graph, or as a kernel of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from inductor_rocm.autotune.candidate import Candidate, Kernel
from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.tensors import index_bits
from inductor_rocm.compat import hip_runtime
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.hip import HipGemmConfig
from inductor_rocm.hip.kernel import find_compiler
from inductor_rocm.hip.template import HipTemplate, template_source
from inductor_rocm.templates import gemm, hip_gemm

_REPORTED = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "group_m", "xcds")


def hip_template(
    problem: GemmProblem,
    config: HipGemmConfig,
    chip: Chip,
    numbers: Mapping[str, Any],
    *,
    cdiv: Callable[[Any, Any], Any] = lambda a, b: -(-a // b),
    maximum: Callable[[Any, Any], Any] = max,
    alpha: float = 1,
    beta: float = 1,
) -> HipTemplate:
    """`numbers` are those of `hip_gemm.numbers`: integers or symbols, with arithmetic to match."""
    tiles = cdiv(numbers["m"], config.block_m) * cdiv(numbers["n"], config.block_n)
    dynamic = [name for name, dim in hip_gemm.dimensions(problem).items() if dim.dynamic]
    return HipTemplate(
        name=gemm.NAME,
        config={name: getattr(config, name) for name in _REPORTED},
        threads=config.num_warps * chip.wave_size,
        headers=[hip_gemm.header(config)],
        scalars={name: numbers[name] for name in dynamic},
        grid=(tiles, *gemm.batch_grid(numbers.get("batches"), cdiv, maximum)),
        max_width=hip_gemm.output_width(problem, config, chip),
        body=hip_gemm.body(problem, config, alpha, beta),
    )


def hip_candidate(
    problem: GemmProblem,
    config: HipGemmConfig,
    chip: Chip,
    *,
    emulated: bool,
    stands_for: GemmProblem | None = None,
) -> Candidate:
    values = {name: dim.value for name, dim in hip_gemm.dimensions(problem).items()}
    template = hip_template(problem, config, chip, values)
    dtypes = {name: STORAGE[tensor.dtype].torch for name, tensor in problem.tensors().items()}
    out_dtype = dtypes.pop("out")
    bits = index_bits((stands_for or problem).tensors().values())
    spec = HipSpec(
        template_source(template, dtypes, out_dtype, bits),
        chip.arch,
        find_compiler(chip.arch, emulated=emulated),
        hip_runtime.cache_folder(),
    )
    kernel = Kernel(spec, template.grid, (*dtypes, "out"), tuple(template.scalars.values()))
    return Candidate(config, (kernel,))
