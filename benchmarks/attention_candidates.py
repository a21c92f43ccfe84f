"""Build the first-ranked attention kernels for each chip and head size, forward and backward.

    python benchmarks/attention_candidates.py [--arch gfx1100 ...] [--dtype bf16] [--head 64 ...]

Needs no GPU. Every kernel must fit LDS. In 16 bits, a forward one with a head of up to 128 must not
spill, nor a backward one on RDNA with a head of up to 256. A config that fails gives way to the
next, as in a compile. Exits with 1 if four fail.
"""

from __future__ import annotations

import argparse
import itertools
import sys

import triton

from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.heuristics.chips import CHIPS, Chip
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.attention.task import AttentionTask
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.support.tables import format_table
from inductor_rocm.tuning.builder import Builder, BuildFailure
from inductor_rocm.tuning.tensors import Dim

HEAD_SIZES = (64, 80, 128, 256, 512)
TRIES = 4


def training_kernels(dtype: str, head_dim: int) -> tuple[AttentionProblem, ...]:
    """Causal, with grouped heads: both add a loop, and so registers."""
    sizes = {"batch": Dim(2), "heads": Dim(32), "queries": Dim(4096), "keys": Dim(4096)}
    return AttentionProblem(
        dtype=dtype,
        head_dim=head_dim,
        value_dim=head_dim,
        group=4,
        causal=True,
        trains=True,
        **sizes,
    ).kernels()


def is_acceptable(problem: AttentionProblem, used: Resources, chip: Chip) -> bool:
    widest = 128 if problem.kernel == "forward" else 0 if chip.matrix_unit == "mfma" else 256
    may_spill = problem.dtype == "fp32" or problem.head_dim > widest
    return used.lds_bytes <= chip.lds_per_workgroup and (may_spill or not used.spills)


def first_acceptable(
    builder: Builder, problem: AttentionProblem, target: Target
) -> tuple[int, Resources] | None:
    """Return its place in the ranking, from 1, and its figures."""
    task = AttentionTask(problem, EmulatedRuntime.of(target))
    for place, config in enumerate(task.configs[:TRIES], 1):
        built = builder.submit(task.candidate(config).spec).result()
        print(
            target.arch, problem.dtype, problem.head_dim, problem.kernel, config, built, flush=True
        )
        if not isinstance(built, BuildFailure) and is_acceptable(problem, built, target.chip):
            return place, built
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", choices=CHIPS, default=list(CHIPS), metavar="ARCH")
    parser.add_argument(
        "--dtype", nargs="+", choices=["fp16", "bf16", "fp32"], default=["bf16", "fp32"]
    )
    parser.add_argument("--head", nargs="+", type=int, default=HEAD_SIZES, metavar="SIZE")
    args = parser.parse_args()
    print(f"Triton {triton.__version__}")
    rows = []
    with Builder(1) as builder:
        for dtype, arch in itertools.product(args.dtype, args.arch):
            problems = [each for size in args.head for each in training_kernels(dtype, size)]
            results = [first_acceptable(builder, each, find_target(arch)) for each in problems]
            found = [result for result in results if result]
            firsts = sum(place == 1 for place, _ in found)
            clean = sum(not used.spills for _, used in found)
            rows.append((arch, dtype, len(problems), len(found), firsts, clean))
    header = ("arch", "dtype", "kernels", "acceptable", "at the first try", "without spills")
    print(format_table(header, rows))
    return 0 if all(row[2] == row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
