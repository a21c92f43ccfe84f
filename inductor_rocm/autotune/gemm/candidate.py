"""The GEMM template as a kernel of its own, with the kernels that add up its partial sums."""

from __future__ import annotations

import functools

from inductor_rocm.autotune.candidate import (
    Candidate,
    Writer,
    render,
    scales_and_bias,
    sum_of_planes,
)
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.tensors import Tensor
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.templates import gemm


def gemm_candidate(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    *,
    pointer_ranges: bool,
    stands_for: GemmProblem | None = None,
) -> Candidate:
    """Render `config` for `problem`.

    `pointer_ranges` says if Inductor marks tensors under 2 GiB. A problem that `stands_for` a
    larger one is addressed as that one will be, since 64-bit offsets cost time.
    """
    tensors, real_tensors = (_tensors(each, config) for each in (problem, stands_for or problem))
    constants = gemm.constants(problem, config, chip)
    output = "sums" if config.split_k > 1 else "out"
    output_size = [dim.value for dim in tensors[output].shape]
    product = render(
        gemm.NAME,
        constants,
        tensors,
        output=output,
        grid=gemm.grid(output_size, constants, lambda a, b: -(-a // b), max),
        config=config,
        chip=chip,
        real_tensors=real_tensors,
        pointer_ranges=pointer_ranges,
        epilogue=None if config.split_k > 1 else scales_and_bias,
        tensor_name=lambda name: name.lower().replace("scale", "scale_b").replace("out", output),
    )
    writer = functools.partial(Writer, tensors, real_tensors, chip, pointer_ranges)
    suffixes = part_suffixes(problem) if config.split_k > 1 else []
    return Candidate(config, (product, *(sum_of_planes(writer(), suffix) for suffix in suffixes)))


def part_suffixes(problem: GemmProblem) -> list[str]:
    """What follows a tensor's name, for each of the products."""
    return ["", *map(str, range(1, len(problem.siblings) + 1))]


def _tensors(problem: GemmProblem, config: GemmConfig) -> dict[str, Tensor]:
    names = (f"sums{suffix}" for suffix in part_suffixes(problem))
    sums = zip(names, problem.partial_sums(config.split_k), strict=True)
    return problem.all_tensors() | (dict(sums) if config.split_k > 1 else {})
