"""The HIP GEMMs by themselves: each config's answer, its use of LDS, and what it is built to."""

import itertools
import random

import numpy as np
import pytest
from harness import ON_GPU, needs_clang, operands_of, runtime_of
from test_hip_compilers import TARGETS, compiler_for

from inductor_rocm.emulator import memory
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.config import LAYOUTS
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.tuning.untimed import misfit

pytestmark = pytest.mark.usefixtures("strict_hip")

MATRIX_CHIPS = ("gfx1100", "gfx1201", "gfx908", "gfx90a", "gfx942", "gfx950")


def run(task, config):
    operands = operands_of(task, 2**20)
    launch = task.candidate(config).load(task.runtime, operands)
    assert operands.wrong_answer(launch, [None]) is None, f"{task.problem}: {config}"


@pytest.mark.parametrize("arch", [None] if ON_GPU else [*MATRIX_CHIPS, "gfx1030"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.sweep) for s in range(1, 12))]
)
def test_any_config_in_every_layout(arch, seed):
    rng, runtime = random.Random(f"configs {arch} {seed}"), runtime_of(arch)
    for layout in LAYOUTS * (6 if ON_GPU else 1):
        rows = [1, 3, 8] + [24, 72, 257] * 2 * bool(runtime.target.chip.matrix_unit)
        shape = rng.choice(rows), rng.choice([1, 20, 72, 264]), rng.choice([1, 40, 136, 1030, 2056])
        problem = dense_problem(shape, rng.choice(["fp16", "bf16"]), layout, rng.random() < 0.5)
        task = GemmTask(problem, runtime)
        run(task, rng.choice(task.hip_configs()))


@pytest.mark.parametrize("arch", [None] if ON_GPU else ["gfx1030"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.sweep) for s in range(1, 6))]
)
def test_any_fp32_config_in_every_layout(arch, seed):
    rng = random.Random(seed)
    for layout in LAYOUTS:
        shape = rng.choice([17, 72, 130]), rng.choice([18, 72, 133]), rng.choice([1, 42, 136, 259])
        task = GemmTask(dense_problem(shape, "fp32", layout, rng.random() < 0.5), runtime_of(arch))
        run(task, rng.choice(task.hip_configs()))


@needs_clang
@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gfx1030", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("layout", ["rc", "cr"])
def test_no_fp32_config_spills(arch, layout):
    task = GemmTask(dense_problem((4096, 4096, 4096), "fp32", layout, True), runtime_of(arch))
    for config in task.hip_configs()[:8]:
        assert misfit(task.candidate(config).spec.resources(), task.target.chip) is None, config


def phases(lanes, *, is_write, banks):
    """The lanes whose 16-byte accesses LDS serves together, as AMD describes them for CDNA.

    Reads are also held to runs of neighbouring lanes, since RDNA's grouping is not published.
    """
    count = 8 if is_write else banks // 4
    yield from np.arange(lanes).reshape(-1, count)
    if not is_write:
        quads = [[0, 5], [1, 4], [2, 7], [3, 6]] if banks == 32 else [[0, 3, 5, 6], [1, 2, 4, 7]]
        for half in range(0, lanes, 32):
            yield from (
                half + (4 * np.array(each)[:, None] + np.arange(4)).ravel() for each in quads
            )


@needs_clang
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942", "gfx950"])
@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize("tile", [(128, 64, 32, 4), (64, 32, 64, 2), (16, 32, 128, 2)], ids=str)
def test_lds_has_no_bank_conflicts(arch, layout, tile, monkeypatch):
    target, accesses = find_target(arch), []

    def watch(method, is_write):
        def watched(self, addresses, what, mask):
            size = what.shape[-1] * what.itemsize if is_write else what
            accesses.append((is_write, size, addresses.reshape(-1, target.chip.wave_size).copy()))
            return method(self, addresses, what, mask)

        return watched

    monkeypatch.delenv("INDUCTOR_ROCM_CHECK_BARRIERS")
    monkeypatch.setattr(memory.Segment, "load", watch(memory.Segment.load, False))
    monkeypatch.setattr(memory.Segment, "store", watch(memory.Segment.store, True))
    m, n, k, waves = tile
    config = HipGemmConfig(block_m=m, block_n=n, block_k=k, num_warps=waves, num_stages=2)
    run(GemmTask(dense_problem((m, n, 3 * k), "fp16", layout, False), runtime_of(arch)), config)

    assert {(is_write, size) for is_write, size, _ in accesses} == {(True, 16), (False, 16)}
    for is_write, _, addresses in accesses:
        banks = 64 if arch == "gfx950" and not is_write else 32
        for lanes in phases(addresses.shape[1], is_write=is_write, banks=banks):
            for wave in addresses:
                distinct = np.unique(wave[lanes])  # lanes that read one address share the access
                assert len(np.unique(distinct // 4 % banks)) == len(distinct)


@needs_clang
@pytest.mark.parametrize("arch", MATRIX_CHIPS)
def test_the_first_choice_loads_the_next_step_before_it_multiplies(arch):
    task = GemmTask(dense_problem((4096,) * 3, "fp16", "rc", bias=False), runtime_of(arch))
    binary = task.candidate(task.hip_configs()[0]).spec.build()
    assert binary.spills == 0
    loop = binary.assembly.partition("Inner Loop Header")[2].partition("s_cbranch")[0]
    words = [line.split()[0] for line in loop.splitlines() if line.strip()]
    first = {
        kind: next(i for i, word in enumerate(words) if word.startswith(kind))
        for kind in ("global_load", ("v_wmma", "v_mfma"), ("ds_store", "ds_write"))
    }
    assert list(first.values()) == sorted(first.values())
    loads = {word for word in words if word.startswith("global_load")}
    assert loads <= {"global_load_b128", "global_load_dwordx4"}


@needs_clang
@pytest.mark.parametrize(("backend", "arch"), TARGETS)
def test_the_run_time_compilers_build_them(backend, arch, tmp_path):
    compiler, runtime = compiler_for(backend), runtime_of("gfx1030" if backend == "cuda" else arch)
    for rows, dtype, layout in [
        (4, "fp16", "rc"),
        (8, "bf16", "rr"),
        (4096, "fp16", "rc"),
        (4096, "bf16", "cr"),
    ]:
        problem = dense_problem((2, rows, 4096, 4096), dtype, layout, bias=True)
        task = GemmTask(problem, runtime)
        for config in task.hip_configs()[:1]:
            spec = HipSpec(task.candidate(config).spec.source, arch, compiler, tmp_path)
            assert spec.build().spills == 0, f"{problem}: {config}"


@needs_clang
@pytest.mark.sweep
@pytest.mark.parametrize("arch", CHIPS)
def test_no_first_choice_spills(arch):
    target = find_target(arch)
    shapes = [(1, 4096, 4096), (8, 4096, 14336), (512, 768, 3072), (4096,) * 3, (1000, 50257, 768)]
    for shape, layout in itertools.product(shapes, ("rc", "rr", "cr")):
        problem = dense_problem(shape, "bf16", layout, bias=True)
        task = GemmTask(problem, runtime_of(arch))
        for config in task.hip_configs()[:1]:
            spec = task.candidate(config).spec
            assert misfit(spec.resources(), target.chip) is None, f"{problem}: {config}"
