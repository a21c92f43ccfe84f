"""Read the GEMM's main loop from the assembly: our first choices beside stock Inductor's best.

    python benchmarks/gemm_main_loop.py [gfx1100 ...]

Needs no GPU. The product is `F.linear` at 4096x4096x4096 in fp16. Matrix instructions differ in
size, so the others are counted for each 16x16x16 multiplications. Stock's best is the candidate
with the fewest of those, among all that fit. Exits with 1 if ours has more of them, narrower loads
or fewer waves, or if on WMMA our HIP loop has more of them than our Triton loop.
"""

from __future__ import annotations

import math
import re
import sys
from collections import defaultdict
from typing import NamedTuple

import triton
from gemm_candidates import spec_for
from stock_gemm import SIZE, Built, stock_kernels

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.support.tables import format_table
from inductor_rocm.tuning.untimed import first_that_fits, misfit

ARCHS = ("gfx1100", "gfx1201", "gfx942", "gfx950")
_MATRIX = re.compile(r"v_(?:wmma|mfma)_\w+?_(\d+)x(\d+)x(\d+)")


class Loop(NamedTuple):
    config: str
    matrix: int
    others: int
    others_per_unit: float
    load_bytes: int  # of the narrowest global load, per lane
    lds_read_bytes: int
    vgprs: int | None
    waves: int  # per SIMD

    def is_as_good_as(self, other: Loop) -> bool:
        wide = self.load_bytes >= other.load_bytes and self.lds_read_bytes >= other.lds_read_bytes
        return wide and self.others_per_unit <= other.others_per_unit and self.waves >= other.waves


def opcodes(assembly: str) -> list[str]:
    return re.findall(r"^\t([a-z]\w+)", assembly, flags=re.MULTILINE)


def loops(assembly: str) -> dict[str, str]:
    """The text of each loop. LLVM's comments say which loop each block belongs to."""
    texts: dict[str, str] = defaultdict(str)
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.)", assembly, flags=re.MULTILINE):
        member = re.search(r"in Loop: Header=(\w+)", block)
        if header := member or re.match(r"\.L(\w+):[^\t]*Loop Header", block):
            texts[header[1]] += block
    return texts


def main_loop(assembly: str) -> list[str]:
    """The opcodes of the longest loop."""
    return max(map(opcodes, loops(assembly).values()), key=len)


def _bytes_per_lane(opcode: str) -> int:
    if dwords := re.search(r"dword(?:x(\d))?", opcode):
        return 4 * int(dwords[1] or 1)
    bits = re.search(r"_[bui](\d+)", opcode)
    size = int(bits[1]) // 8 if bits else 2 if "short" in opcode else 1
    return 2 * size if re.search("read2|2addr", opcode) else size


def read_loop(kernel: Built, chip: Chip) -> Loop:
    opcodes = main_loop(kernel.assembly)
    shapes = [match.groups() for opcode in opcodes if (match := _MATRIX.match(opcode))]
    units = sum(math.prod(map(int, shape)) for shape in shapes) / 16**3
    others = len(opcodes) - len(shapes)
    loads, lds_reads = (
        min(_bytes_per_lane(opcode) for opcode in opcodes if re.match(pattern, opcode))
        for pattern in ("(buffer|global)_load", "ds_(read|load)")
    )
    vgprs, lds_bytes = kernel.resources.vgprs, kernel.resources.lds_bytes
    waves = chip.waves_per_simd(vgprs=vgprs or 0, lds_bytes=lds_bytes, num_warps=kernel.num_warps)
    return Loop(kernel.name, len(shapes), others, others / units, loads, lds_reads, vgprs, waves)


def hip_kernel(problem: GemmProblem, target: Target) -> Built:
    task = GemmTask(problem, EmulatedRuntime.of(target))
    config = task.hip_configs()[0]
    spec = task.candidate(config).spec
    assert not spec.resources().spills, f"{config} spills"
    assembly = spec.build().assembly
    return Built(str(config), spec.resources(), config.num_warps, assembly, seconds=0)


def main() -> int:
    problem = dense_problem((SIZE,) * 3, "fp16", "rc", bias=False)
    rows, passed = [], True
    for target in map(find_target, sys.argv[1:] or ARCHS):
        chip, config = target.chip, first_that_fits(GemmTask(problem, EmulatedRuntime.of(target)))
        ours = read_loop(Built.of(str(config), spec_for(problem, config, target)), chip)
        fitting = [each for each in stock_kernels(target.arch) if not misfit(each.resources, chip)]
        stock = min((read_loop(k, chip) for k in fitting), key=lambda loop: loop.others_per_unit)
        passed &= ours.is_as_good_as(stock) and config == problem.ranked(target)[0]
        hip = read_loop(hip_kernel(problem, target), chip)
        if chip.matrix_unit == "wmma":
            passed &= hip.others_per_unit <= ours.others_per_unit
        for whose, loop in (("stock", stock), ("our Triton", ours), ("our HIP", hip)):
            counts = *loop[1:3], f"{loop.others_per_unit:.2f}", *loop[4:]
            rows.append((target.arch, whose, *counts, loop.config))
    header = ("matrix", "others", "others per 16x16x16", "load bytes", "LDS read bytes", "VGPRs")
    print(f"Triton {triton.__version__}")
    print(format_table(("arch", "whose", *header, "waves", "config"), rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
