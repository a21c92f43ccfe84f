"""Whatever goes wrong in tuning, the compile finishes and is right."""

import itertools
import time

import pytest
import torch
from harness import assert_matches_eager, randn
from rig import TARGET

from inductor_rocm import errors
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.cache.suspects import Suspects
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.runtime import build_pool
from inductor_rocm.tuning import builder
from inductor_rocm.tuning.job import Job

M, N, K = 40, 48, 512
PROBLEM = dense_problem((M, N, K), "fp16", "rr", bias=False)
RANKED = PROBLEM.ranked(TARGET)


def compile_and_check(rig, **options):
    assert_matches_eager(rig.compile(torch.mm, **options), torch.mm, randn(M, K), randn(K, N))
    ((_, entry),) = Store().entries()
    return entry


def outcomes(entry):
    return {RANKED.index(t.config): t.outcome for t in entry.trials if t.config}


def tile_of(launch):
    return tuple(launch.constants[f"BLOCK_{axis}"] for axis in "MNK")


@pytest.mark.parametrize(
    ("fault", "outcome", "words"),
    [
        ("skips most of K", Outcome.WRONG, "off by"),
        ("gives NaN", Outcome.WRONG, "NaNs"),
        ("misses one element", Outcome.WRONG, "never wrote"),
        ("does not compile", Outcome.FAILED, "no_such_function"),
        ("aborts", Outcome.CRASHED, "Aborted: LLVM ERROR: planted"),
        ("hangs", Outcome.HUNG, "not built after 8 s"),
    ],
)
def test_a_faulty_candidate_loses_and_is_remembered(
    fault, outcome, words, rig, launches, monkeypatch
):
    monkeypatch.setattr(builder, "BUILD_TIMEOUT_SECONDS", 8)
    rig.faults[0] = fault
    rig.claimed_seconds = {0: 1e-6, "library": 1.0}
    entry = compile_and_check(rig)
    (trial,) = [trial for trial in entry.trials if trial.config == RANKED[0]]
    assert (trial.outcome, entry.status) == (outcome, Status.COMPLETE)
    assert words in trial.detail
    best = entry.best.config
    assert best != RANKED[0]
    assert [tile_of(gemm) for gemm in launches.gemms] == [
        (best.block_m, best.block_n, best.block_k)
    ]

    rig.built.clear()
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (3, 1), "full": (2, 3)})
    monkeypatch.setattr("inductor_rocm.tuning.job._NEIGHBOURS", 0)
    assert outcomes(rig.tune(PROBLEM, tune="full"))[0] is outcome
    assert rig.built == [1, 2]


def test_a_failed_build_gives_its_place_to_the_next(rig):
    rig.faults = {0: "does not compile", 3: "does not compile"}
    assert sorted(outcomes(rig.tune(PROBLEM))) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("fault", ["skips most of K", "misses one element"])
def test_wrong_answers_are_caught_without_any_blas(fault, rig, monkeypatch):
    for op in ("mm", "bmm", "addmm", "baddbmm"):
        monkeypatch.setattr(torch, op, None)
    rig.faults[0] = fault
    entry = rig.tune(dense_problem((2, M, N, K), "fp16", "rc", bias=True), blas="none")
    assert [trial.outcome for trial in entry.trials].count(Outcome.WRONG) == 1
    assert entry.best
    assert entry.library is None


def test_a_time_that_beats_the_hardware_is_refused(rig, launches):
    rig.claimed_seconds = {1: 1e-12, "library": 1.0}
    entry = compile_and_check(rig)
    assert outcomes(entry)[1] is Outcome.TOO_FAST
    assert entry.best.config != RANKED[1]
    assert launches.gemms


def test_when_every_candidate_is_wrong_the_library_serves(rig, launches):
    rig.faults = dict.fromkeys(range(20), "gives NaN")
    entry = compile_and_check(rig)
    assert set(outcomes(entry).values()) == {Outcome.WRONG}
    assert not launches.gemms
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        compile_and_check(rig, kernels="triton")
    assert isinstance(errors.unwrapped(caught.value), errors.NoWorkingKernel)


def test_a_library_that_raises_leaves_our_kernel(rig, monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(torch, "mm", no_kernel)
    entry = rig.tune(PROBLEM)
    assert entry.library.outcome is Outcome.FAILED
    assert entry.winner() is entry.best is not None


def test_builders_that_cannot_start_blame_no_candidate(rig, launches, monkeypatch):
    build_pool.stop_idle_workers()
    monkeypatch.setattr(build_pool.build_worker, "__name__", "no_such_module")
    entry = compile_and_check(rig)
    assert entry.status is Status.UNTIMED
    assert "no_such_module" in entry.reason
    assert not any(trial.is_fault for trial in entry.trials)


@pytest.mark.parametrize("trouble", ["no disk for Triton", "no C compiler"])
def test_the_machines_trouble_is_not_held_against_a_candidate(trouble, rig, monkeypatch, tmp_path):
    def load(*args):
        raise RuntimeError("Failed to find C compiler")

    with monkeypatch.context() as patch:
        if trouble == "no C compiler":
            patch.setattr("rig.PlantedRuntime.launcher", load)
        else:
            (tmp_path / "file").touch()
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "triton"))
        entry = rig.tune(PROBLEM)
    assert (entry.status, set(outcomes(entry).values())) == (Status.UNTIMED, {Outcome.NOT_TIMED})
    assert sorted(outcomes(rig.tune(PROBLEM))) == [0, 1, 2]


def test_out_of_memory_at_each_allocation(rig, tmp_path, monkeypatch):
    small = dense_problem((20, 24, 64), "fp16", "rc", bias=True)
    for index in itertools.count():
        monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path / str(index)))
        rig.allocations, rig.failing_allocations, rig.plans = 0, range(index, index + 1), []
        entry = rig.tune(small)
        assert entry.status is Status.COMPLETE
        assert not any(trial.is_fault for trial in entry.trials)
        if len(rig.plans) == 1:
            break
        assert rig.plans[1].arena_bytes <= rig.plans[0].arena_bytes // 2
        if index == 40:  # the rest are the same few, in further rounds of timing
            break
    assert index > 20


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_memory_that_never_comes_back(first, kernels, rig, launches):
    rig.failing_allocations = range(first, 10**6)
    entry = compile_and_check(rig, kernels=kernels)
    assert entry.status is Status.UNTIMED
    assert "of memory" in entry.reason
    assert len(launches.gemms) == (kernels == "triton")


def test_the_time_budget_cuts_a_hang_short(rig):
    rig.faults[2] = "hangs"
    start = time.monotonic()
    entry = rig.tune(PROBLEM, time_budget=1)
    assert time.monotonic() - start < 5
    assert (entry.status, entry.reason) == (Status.UNTIMED, "the time budget ran out")
    assert outcomes(entry)[2] is Outcome.NOT_TIMED


class Abort(BaseException):
    """Stands for the end of the process, after which nothing is written."""


@pytest.mark.parametrize("ending", [errors.KernelFault, Abort, KeyboardInterrupt])
def test_a_candidate_that_crashed_the_gpu_is_left_out_of_the_next_run(ending, rig, monkeypatch):
    """AMD's runtime aborts the process, and NVIDIA's fails every later call."""
    load = Job._load

    def run_with_a_crash_in(crashing):
        def crash():
            if ending is Abort:
                patches.setattr(Suspects, "_save", lambda *_: None)
            patches.setattr(type(rig.runtime), "has_crashed", lambda _: True)
            raise RuntimeError("illegal access") if ending is errors.KernelFault else ending

        with monkeypatch.context() as patches:
            patches.setattr(Job, "_load", lambda *a: crash if a[1] == crashing else load(*a))
            with pytest.raises(ending):
                rig.tune(PROBLEM)

    for config in RANKED[:2]:
        run_with_a_crash_in(config)
    entry = rig.tune(PROBLEM)
    crashed = {place for place, outcome in outcomes(entry).items() if outcome is Outcome.CRASHED}
    assert crashed == (set() if ending is KeyboardInterrupt else {0, 1})
    assert (entry.status, len(outcomes(entry))) == (Status.COMPLETE, 3 + len(crashed))
    assert not [*Store().folder.glob("*.running")]
