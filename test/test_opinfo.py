"""A seeded slice of the operator sweep, and the sweep's own rule, workers and report."""

import collections
import os
import signal
import time

import pytest
import torch
from harness import ON_GPU, ROOT, python
from opinfo import judge, report, routes, trial
from opinfo.cases import Sample
from opinfo.sweep import Journal
from opinfo.workers import Lost, run_jobs

SWEEP = ROOT / "test" / "opinfo_sweep.py"
ROUTES = routes.ON_GPU if ON_GPU else ("gfx1100-triton", "gfx942-hip")


def test_a_slice_of_the_database(tmp_path):
    journal = tmp_path / "journal"
    done = python(SWEEP, journal, "--routes", *ROUTES, "--slice", 12, "--workers", 1)
    records = Journal(journal).records
    assert len(records) == 24
    outcomes = [outcome for record in records.values() for outcome in record["outcomes"]]
    assert {outcome["status"] for outcome in outcomes} == {trial.PASSED}, done.stdout
    assert {"triton", "hip"} <= {kernel for outcome in outcomes for kernel in outcome["kernels"]}


@pytest.mark.sweep
def test_a_sweep_goes_on_from_where_it_stopped(tmp_path):
    journal = tmp_path / "journal"
    common = SWEEP, journal, "--routes", ROUTES[1], "--dtypes", "float16", "--ops", "mm"
    python(*common)
    with journal.open("a") as file:
        file.write('\n{"route": "cut sho')
    progress = python(*common, "nn.functional.conv2d").stderr
    assert "[1/1]" in progress
    assert len(Journal(journal).records) == 2
    assert "was begun with" in python(*common, "--seed", 1, check=False).stderr
    assert "is named 'conv2d'" in python(*common, "conv2d", check=False).stderr


class Planted:
    """A case whose op is `compiled` only while Dynamo traces it."""

    device = "cpu"
    dynamic = is_elementwise = is_uninitialised = False

    def __init__(self, eager, compiled):
        self.op = lambda x: compiled(x) if torch.compiler.is_compiling() else eager(x)


@pytest.mark.parametrize(
    ("eager", "compiled", "status", "words"),
    [
        (torch.sin, torch.sin, trial.PASSED, ""),
        (torch.sin, lambda x: x.sin() * 1.001, trial.WRONG, "leaf 0"),
        (torch.sin, lambda x: x.sin() + 2 * (x - x.detach()), trial.WRONG, "leaf 2"),
        (lambda x: x.detach().sin(), lambda x: x.detach().sin_(), trial.WRONG, "leaf 1"),
        (torch.rand_like, torch.rand_like, trial.PASSED, ""),
        (torch.rand_like, lambda x: 0.8 * torch.rand_like(x), trial.WRONG, "mean and spread"),
        (torch.sin, lambda x: x @ x, trial.ERROR, "matmul"),
        (lambda x: x @ x, torch.sin, trial.NO_EAGER, "cannot be multiplied"),
    ],
    ids=["right", "value", "gradient", "input", "random", "distribution", "error", "eager"],
)
def test_a_planted_fault_is_found(eager, compiled, status, words):
    x = torch.linspace(-2, 2, 200).view(10, 20).requires_grad_(words == "leaf 2")
    [outcome] = trial.attempt("gfx942-hip", Planted(eager, compiled), [Sample((x,), {})])
    assert (outcome.status, words in outcome.detail) == (status, True), outcome
    assert outcome.kernels == (("hip",) if status in (trial.PASSED, trial.WRONG) else ())


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("result", "eager", "reference", "elementwise", "is_right"),
    [
        ([NAN, INF, 1.0], [NAN, INF, 1.0], [NAN, INF, 1.0], True, True),
        ([NAN, 1.0], [0.0, 1.0], [0.0, 1.0], False, False),
        ([0.0, 1.0], [NAN, 1.0], [NAN, 1.0], False, False),
        ([-INF], [INF], [INF], False, False),
        ([1e4, 1e-3], [1e4, 0.0], [1e4, 0.0], False, True),  # a sum may cancel
        ([1e4, 1e-3], [1e4, 0.0], [1e4, 0.0], True, False),
        ([1e4, 1e-2], [1e4, 0.0], [1e4, 0.0], False, False),
        ([2.0, 5.0], [2.0, 5.0], [3.0, 5.0], False, True),
        ([2.0, 4.0], [2.0, 5.0], [3.0, 5.0], False, False),  # eager's jump excuses nothing else
        ([1, 3], [1, 2], [1, 3], False, True),
        ([1, 4], [1, 2], [1, 3], False, False),
        ([2**53 + 1], [2**53], [2**53], True, False),
        ([1 + 1j], [1 - 1j], [1 - 1j], True, False),
    ],
)
def test_the_rule(result, eager, reference, elementwise, is_right):
    leaves = ([torch.tensor(values)] for values in (result, eager, reference))
    assert (judge.wrong_values(*leaves, elementwise=elementwise) is None) == is_right


@pytest.mark.parametrize("other", [[torch.zeros(3, 1)], [torch.zeros(3).half()], [0.0], []])
def test_shapes_and_dtypes_must_match(other):
    assert judge.wrong_form([torch.ones(3)], [torch.zeros(3)]) is None
    assert judge.wrong_form(other, [torch.zeros(3)])


def misbehave(job):
    if job == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60 * (job == "hang"))
    return os.getpid()


def test_a_crash_or_a_hang_costs_one_job():
    jobs = collections.deque(["first", "second", "crash", "third", "hang", "last"])
    results = dict(run_jobs(misbehave, jobs, workers=1, timeout=2))
    assert results.pop("crash") == Lost(timed_out=False, reason="SIGKILL")
    assert results.pop("hang") == Lost(timed_out=True, reason="no answer in 2 s")
    assert results.pop("first") == results["second"]
    assert len(set(results.values())) == 3


@pytest.mark.parametrize(
    ("stock", "ours", "is_good"),
    [
        (["passed"] * 100, ["error"] * 2 + ["passed"] * 98, True),
        (["passed"] * 100, ["crashed"] * 3 + ["passed"] * 97, False),
        (["passed"] * 100, ["wrong"] + ["passed"] * 99, False),
        (["wrong", "error", "passed"], ["wrong", "error", "passed"], True),
        (["error", "passed"], ["wrong", "passed"], False),
        (["fails in eager"], ["fails in eager"], False),
    ],
)
def test_a_route_answers_for_what_stock_passes(tmp_path, stock, ours, is_good):
    journal = Journal(tmp_path / "journal")
    for route, statuses in {"stock": stock, "gfx942-hip": ours}.items():
        outcomes = [vars(trial.Outcome(status, "the cause")) for status in statuses]
        record = {"route": route, "case": "mm float32", "cpu_seconds": 1, "outcomes": outcomes}
        journal.add(record)
    assert report.is_good(journal.records) == is_good
    assert f"gfx942-hip\n    {ours[0]}: the cause" in report.render(journal.records)
