"""Convolutions in the tuner: who wins, what is shared between sizes, and what is never called."""

import dataclasses
import random

import pytest
import torch
from conv_helpers import channels_last, check, convs, dense_conv, random_case
from harness import operands_of, randn
from rig import PlantedRuntime, task_of

from inductor_rocm.cache import render
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import UnusableLibraryWarning
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.conv.operands import ConvOperands
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.tuning.keys import cache_key
from inductor_rocm.tuning.plan import SLACK_BYTES
from inductor_rocm.tuning.tensors import Dim
from inductor_rocm.tuning.tuner import Tuner

SMALL = dense_conv(1, (6, 6), 16, 16, 3, channels_last=True)


@pytest.fixture(autouse=True)
def _one_candidate(monkeypatch):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 1), "full": (1, 3)})
    monkeypatch.setattr("inductor_rocm.tuning.job._NEIGHBOURS", 0)


def model(x, weight, bias):
    return torch.conv2d(x, weight, bias, padding=1)


def arguments(side=6, layout=channels_last):
    return layout(randn(1, 16, side, side)), layout(randn(16, 16, 3, 3)), randn(16)


def claim(rig, ours, library):
    rig.claimed_by_problem = lambda problem, is_library: library if is_library else ours


@pytest.mark.parametrize(
    ("ours", "layout", "wins"),
    [
        (5e-5, channels_last, True),
        (2e-4, channels_last, False),
        (0.985e-4, channels_last, True),  # the library's bias would take a kernel
        (0.985e-4, torch.clone, False),  # and our two copies take more
    ],
)
def test_the_template_replaces_the_library_only_if_faster(ours, layout, wins, rig, launches):
    claim(rig, ours, 1e-4)
    check(rig.compile(model, layout_optimization=False), model, *arguments(layout=layout))
    assert len(convs(launches)) == wins
    ((_, entry),) = Store().entries()
    assert "conv2d fp16 ~64px 16>16 kernel=3x3 padding=1x1 bias" in render.format_entry(entry)


@pytest.mark.parametrize("options", [{"conv": "templates"}, {"blas": "none"}, {}], ids=str)
def test_a_library_that_is_ruled_out_is_not_even_timed(options, rig, launches, monkeypatch):
    monkeypatch.setattr(ConvOperands, "library", lambda *_: pytest.fail("the library ran"))
    claim(rig, 1.0, 1e-4)
    compiled, args = rig.compile(model, **options), arguments()
    with torch.backends.cudnn.flags(enabled=bool(options)):
        compiled(*args)
    ((_, entry),) = Store().entries()
    assert entry.best
    assert not entry.libraries
    assert len(convs(launches)) == 1


def routes(problem=SMALL, **options):
    return PlantedRuntime.rig.rivals(problem, **options)


@pytest.mark.parametrize("tune", ["off", "quick"])
@pytest.mark.parametrize("broken", ["conv", "rocblas"])
def test_a_library_that_aborts_is_never_called(broken, tune, rig, launches, monkeypatch):
    monkeypatch.setattr(ConvOperands, "library", lambda *_: pytest.fail("the library ran"))
    rig.probe.plant(**{broken: "aborts"})
    with pytest.warns(UnusableLibraryWarning, match="cannot compute fp16.*Aborted") as caught:
        check(rig.compile(model, tune=tune), model, *arguments())
    assert [each.category for each in caught].count(UnusableLibraryWarning) == 1
    assert (len(convs(launches)), routes().is_provisional) == (1, False)


@pytest.mark.parametrize("tune", ["off", "quick"])
@pytest.mark.parametrize("lack", ["memory", "killed"])
def test_the_template_serves_until_a_probe_has_run(lack, tune, rig, launches, monkeypatch):
    claim(rig, 1.0, 1e-4)
    rig.free_bytes = 512 * MIB if lack == "memory" else rig.free_bytes
    rig.probe.plant(conv="is killed")
    with monkeypatch.context() as patch:
        patch.setattr(ConvOperands, "library", lambda *_: pytest.fail("the library ran"))
        check(rig.compile(model, tune=tune), model, *arguments())
    assert len(convs(launches)) == 1
    rig.free_bytes = 2**30
    rig.probe.plant()
    check(rig.compile(model, tune=tune), model, *arguments())
    assert len(convs(launches)) == 1


@pytest.mark.parametrize("conv_first", [True, False])
def test_no_library_is_probed_twice_or_without_need(conv_first, rig, monkeypatch):
    product = dense_problem((40, 48, 64), "fp16", "rr", bias=False)
    for problem in [SMALL, product][:: 1 if conv_first else -1] * 2:
        assert routes(problem).names
        rig.probe.forget()
    asked = [request["routes"] for request in rig.probe.requests]
    blas = ["hipblaslt", "rocblas", "own"]
    assert asked == ([[*blas, "conv"]] if conv_first else [blas, ["conv"]])
    monkeypatch.setenv("MIOPEN_FIND_MODE", "FAST")
    assert (routes(time_budget=1).names, bool(routes(product, time_budget=1).names)) == ((), True)


def test_a_probe_of_convolutions_that_fails_leaves_products_their_library(rig):
    rig.probe.plant(conv="is killed")
    assert routes().names == routes().names == ()
    assert routes(dense_problem((40, 48, 64), "fp16", "rr", bias=False)).names
    assert len(rig.probe.requests) == 2


def test_a_new_image_size_takes_a_nearby_result(rig):
    def sized(height, width):
        return dataclasses.replace(SMALL, image=(Dim(height), Dim(width)))

    tuned = rig.tune(SMALL)
    assert rig.tune(sized(7, 9)) == tuned
    larger = rig.tune(sized(9, 12))
    assert (larger.best, larger.work_fraction, len(rig.plans)) == (tuned.best, 0.5, 1)
    assert rig.tune(sized(9, 12), tune="full").key != tuned.key


def test_all_large_images_are_near_each_other():
    def nearby(side):
        return dict(task_of(dense_conv(1, (side, side), 8, 8, 3)).nearby())

    assert nearby(4096)[str(dense_conv(1, (256, 256), 8, 8, 3))] == 1 / 256
    assert str(dense_conv(1, (16, 16), 8, 8, 3)) not in nearby(256)


def test_the_key_holds_the_librarys_switches():
    keys = [cache_key(task_of(SMALL, conv=conv)) for conv in ("auto", "templates")]
    for flags in ({"benchmark": True}, {"deterministic": True}, {"allow_tf32": False}):
        with torch.backends.cudnn.flags(enabled=True, **flags):
            keys.append(cache_key(task_of(SMALL)))
    assert len(set(keys)) == len(keys)


def test_a_graphs_convolutions_are_tuned_as_one_batch(rig, monkeypatch):
    def two(x, weight, bias):
        return torch.conv2d(model(x, weight, bias).relu(), weight, stride=2)

    batches, tune = [], Tuner._tune
    monkeypatch.setattr(
        Tuner, "_tune", lambda s, b, *rest: batches.append(len(b)) or tune(s, b, *rest)
    )
    check(rig.compile(two, conv="templates"), two, *arguments(layout=torch.clone))
    assert batches == [2]


def test_a_kernel_that_splits_k_is_timed_with_its_sum(rig):
    entry = rig.tune(dense_conv(1, (2, 2), 1024, 16, 3))
    assert entry.status is Status.COMPLETE
    assert entry.best.config.split_k > 1
    assert {trial.outcome for trial in entry.trials} == {Outcome.BEST, Outcome.TIMED}


@pytest.mark.parametrize("seed", range(30))
def test_the_check_passes_a_right_answer_and_no_other(seed):
    case = random_case(random.Random(seed))
    (x, weight, bias), groups = case.args, case.groups
    problem = ConvProblem(
        dtype="fp32",
        batch=Dim(len(x)),
        image=tuple(map(Dim, x.shape[2:])),
        in_channels=x.size(1),
        out_channels=weight.size(1) * groups if case.transposed else len(weight),
        axes=tuple(case.axes),
        groups=groups,
        transposed=case.transposed,
        bias=bias is not None,
        channels_last=bool(seed % 2),
    )
    operands = operands_of(task_of(problem))
    tensors, out = operands.tensors, operands.tensors["out"]
    right = case(tensors["x"].double(), tensors["w"].double(), None)
    right += tensors["bias"] if problem.bias else 0
    one_off = right.clone()
    one_off[tuple(size // 2 for size in right.shape)] += 1

    def fault(answer, references):
        return operands.wrong_answer(lambda: out.copy_(answer), references)

    assert fault(right, []) is fault(right, [None]) is None
    assert "off by" in fault(right + 0.01, [])
    assert "off by" in fault(one_off, [None])
    assert "never wrote" in fault(right.where(right == one_off, torch.nan), [])


@pytest.mark.parametrize("conv", ["auto", "templates"])
def test_a_large_image_is_timed_on_a_part_of_it(conv):
    problem = dense_conv(4, (2048, 2048), 128, 128, 3)
    task = task_of(problem, conv=conv)
    assert task.plan(2**40).problem == problem
    assert task.plan(task.least_bytes() - MIB) is None
    for room in (task.least_bytes(), 1024 * MIB):
        plan = task.plan(room)
        assert plan.arena_bytes + task.about(plan.problem).temporary_bytes() + SLACK_BYTES <= room
        assert 2**15 <= plan.problem.pixels < problem.pixels


@pytest.mark.parametrize("variable", ["MIOPEN_FIND_MODE", "PYTORCH_MIOPEN_SUGGEST_NHWC"])
def test_miopens_switches_are_in_the_key(variable, monkeypatch):
    keys = {cache_key(task_of(SMALL))}
    for value in "01":
        monkeypatch.setenv(variable, value)
        keys.add(cache_key(task_of(SMALL)))
    assert len(keys) == 3


def test_miopen_is_not_blamed_for_a_full_gpu(rig, monkeypatch):
    def library(operands, name=None, honest=ConvOperands.library):
        if len(rig.plans) == 1:
            raise RuntimeError("miopenStatusAllocFailed")
        return honest(operands, name)

    monkeypatch.setattr(ConvOperands, "library", library)
    assert (rig.tune(SMALL).library.outcome, len(rig.plans)) == (Outcome.TIMED, 2)
