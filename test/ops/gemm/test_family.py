"""The tuner on every kind of product, and its decision on siblings."""

import dataclasses

import pytest
import torch
from harness import ON_GPU, assert_matches_eager, operands_of, randn
from rig import TARGET, task_of

from inductor_rocm.cache.entry import Outcome
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.shapes import dense_problem, packed_problem
from inductor_rocm.tuning.plan import SLACK_BYTES
from inductor_rocm.tuning.tensors import Dim, Operand

LINEAR = torch.nn.functional.linear
WHOLE = GemmConfig(block_m=32, block_n=32, block_k=64, num_warps=2, num_stages=1)
SPLIT = dataclasses.replace(WHOLE, split_k=3)


def int8_weights(shape):
    return packed_problem(shape, "fp16", "int8", bias=True)


def row_scaled(shape):
    dense = dense_problem(shape, "fp8", "rc", True, TARGET.chip.fp8_family)
    a, b = (Operand((Dim(down), Dim(1 - down)), dtype="fp32") for down in (1, 0))
    return dataclasses.replace(dense, scale_a=a, scale_b=b)


def with_siblings(make):
    def group(shape):
        m, n, k = shape
        return dataclasses.replace(make(shape), siblings=(make((m, n // 2, k)), make((m, 16, k))))

    return group


def linear(shape):
    return dense_problem(shape, "fp16", "rc", bias=True)


KINDS = {
    "linear": linear,
    "int8": lambda shape: dense_problem(shape, "int8", "rc", bias=False),
    "fp8": lambda shape: dense_problem(shape, "fp8", "rc", False, TARGET.chip.fp8_family),
    "fp8 by row": row_scaled,
    "int8 weights": int8_weights,
    "siblings": with_siblings(linear),
    "siblings with int8 weights": with_siblings(int8_weights),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_checked_and_timed_whole_and_split(kind, rig, monkeypatch):
    monkeypatch.setattr(GemmProblem, "ranked", lambda *_: [WHOLE, SPLIT])
    monkeypatch.setattr(PackedTask, "hip_configs", lambda _: ())
    entry = rig.tune(KINDS[kind]((40, 96, 400)))
    outcomes = {trial.config: trial.outcome for trial in entry.trials if trial.config}
    assert set(outcomes) == {WHOLE, SPLIT}
    assert set(outcomes.values()) == {Outcome.BEST, Outcome.TIMED}, entry.trials
    if ON_GPU:
        assert entry.library.seconds, entry.trials


@pytest.mark.parametrize("kind", ["int8", "int8 weights", "siblings"])
def test_a_wrong_element_of_any_output_is_found(kind):
    operands = operands_of(task_of(KINDS[kind]((40, 96, 400))), 2**15)
    for libraries in ([None], []):
        assert operands.wrong_answer(operands.library, libraries) is None
        for name in operands.problem.outputs:

            def spoiled(out=operands.tensors[name]):
                operands.library()
                out[-1, -1] += 1 if kind == "int8" else out.abs().max()

            assert "off by" in operands.wrong_answer(spoiled, libraries)
        assert operands.wrong_answer(lambda: None, libraries)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_shrinks_to_its_budget(kind):
    task = task_of(KINDS[kind]((16384, 28672, 8192)))
    for room in (task.least_bytes(), 400 * MIB):
        plan = task.plan(room)
        assert plan.arena_bytes + SLACK_BYTES <= room
        assert {(part.m, part.k, part.a) for part in plan.problem.parts()} == {
            (plan.problem.m, plan.problem.k, plan.problem.a)
        }


def test_a_split_whose_partial_sums_do_not_fit_is_not_tried(rig, monkeypatch):
    wide = dataclasses.replace(WHOLE, split_k=32)
    monkeypatch.setattr(GemmProblem, "ranked", lambda *_: [wide, WHOLE])
    entry = rig.tune(linear((128, 256, 64)), blas="none", memory_budget=8 * MIB)
    assert [trial.config for trial in entry.trials] == [WHOLE]


def test_an_output_that_may_grow_is_never_split():
    fixed = linear((8, 256, 16384))
    assert any(config.split_k > 1 for config in fixed.ranked(TARGET))
    growing = dataclasses.replace(fixed, m=Dim(8, divisor=1))
    assert {config.split_k for config in growing.ranked(TARGET)} == {1}


def test_a_config_whose_grid_hip_cannot_launch_is_not_offered():
    problem = linear((1, 2**27, 16))
    ranked = problem.ranked(TARGET)
    threads = [2**27 // c.block_n * c.split_k * c.num_warps * TARGET.chip.wave_size for c in ranked]
    assert len(ranked) >= 8
    assert max(threads) < 2**32


@pytest.mark.parametrize(
    ("together", "libraries_in_a_row", "launched"),
    [(14e-6, 30e-6, [1]), (21e-6, 40e-6, [0, 0]), (14e-6, 22e-6, [0, 0]), (31e-6, 30e-6, [0, 0])],
    ids=["faster", "slower", "faster only by the clock's own cost", "slower than the library"],
)
def test_siblings_share_a_launch_if_that_was_faster(
    together, libraries_in_a_row, launched, rig, launches
):
    """Apart, each takes 10 us with our kernel and 15 us with the library."""

    def pair(x, one, other):
        return LINEAR(x, one), LINEAR(x, other)

    def seconds(problem, is_library):
        if problem.siblings:
            return libraries_in_a_row if is_library else together
        return 15e-6 if is_library else 10e-6

    rig.claimed_by_problem = seconds
    assert_matches_eager(rig.compile(pair), pair, randn(8, 128), randn(64, 128), randn(32, 128))
    assert [gemm.constants["SIBLINGS"] for gemm in launches.gemms] == launched
    assert len(list(Store().entries())) == 3
