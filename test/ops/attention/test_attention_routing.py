"""Attention in the tuner: against PyTorch's fused kernel, within memory, and checked."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from harness import needs_gpu, operands_of, randn
from rig import task_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.compat.sdpa import FusedKernel
from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.formula import Formula
from inductor_rocm.ops.attention.problem import AttentionProblem, Mask
from inductor_rocm.ops.attention.task import AttentionTask
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.builder import BuildFailure
from inductor_rocm.tuning.job import Job
from inductor_rocm.tuning.tensors import Dim, Tensor

CONFIGS = [AttentionConfig(32, 32, 2, 1), AttentionConfig(16, 32, 1, 1)]
TRAINING = ["attention", "attention_dq", "attention_dkdv"]
sweep = pytest.mark.sweep


@pytest.fixture
def few_configs(monkeypatch):
    def ranked(problem, target):
        splits = 3 if problem.kernel == "decode" else 1
        return [dataclasses.replace(config, splits=splits) for config in CONFIGS]

    monkeypatch.setattr(AttentionProblem, "ranked", ranked)


def problem(batch=1, heads=2, queries=48, keys=48, **more):
    sizes = {"batch": batch, "heads": heads, "queries": queries, "keys": keys}
    usual = {"dtype": "fp16", "head_dim": 16, "value_dim": 16}
    return AttentionProblem(**{name: Dim(size) for name, size in sizes.items()}, **usual | more)


def step(rig, launches, trains, **options):
    """Return the attention templates that a compiled call launches."""
    inputs = [randn(1, 2, 48, 16).requires_grad_(trains) for _ in "qkv"]
    out = rig.compile(lambda *x: F.scaled_dot_product_attention(*x), **options)(*inputs)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(*inputs), atol=2e-3, rtol=0)
    if trains:
        out.sum().backward()
    names = [launch.template for launch in launches if launch.template]
    launches.clear()
    return names


def entries():
    return {entry.key.problem.split()[0]: entry for _, entry in Store().entries()}


@pytest.mark.parametrize(("library", "expected"), [(2e-3, ["attention"]), (0.99e-3, [])])
def test_the_faster_forward_kernel_serves(rig, few_configs, launches, library, expected):
    rig.claimed_by_problem = lambda _, is_library: library if is_library else 1e-3
    assert step(rig, launches, trains=False) == expected
    (entry,) = entries().values()  # the trace and the lowering asked the same question
    assert [trial.outcome for trial in entry.libraries] == [Outcome.TIMED]


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [(0.5e-3, 3e-3, TRAINING), pytest.param(1.5e-3, 1e-3, [], marks=sweep)],
)
def test_training_goes_by_the_whole_step(rig, few_configs, launches, forward, backward, expected):
    times = {"forward": forward, "dq": backward}
    rig.claimed_by_problem = lambda p, is_library: times[p.kernel] if is_library else 1e-3
    assert step(rig, launches, trains=True) == expected
    assert len([*Store().entries()]) == 3
    assert [t.outcome for t in entries()["attention_dq"].libraries] == [Outcome.TIMED]


@pytest.mark.parametrize("options", [{"tune": "off"}, {"memory_budget": "1MiB"}], ids=str)
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=sweep)])
def test_without_timing_a_fused_kernel_stays_and_the_unfused_path_does_not(
    rig, few_configs, launches, options, trains
):
    assert step(rig, launches, trains, **options) == []
    with sdpa_kernel(SDPBackend.MATH):
        assert step(rig, launches, trains, **options) == TRAINING[: 3 if trains else 1]
    assert not rig.rounds


def test_the_unfused_path_is_never_a_rival(rig, few_configs, launches):
    rig.claimed_by_problem = lambda _, is_library: 1e-9 if is_library else 1.0
    with sdpa_kernel(SDPBackend.MATH):
        assert step(rig, launches, trains=False) == ["attention"]
    (entry,) = entries().values()
    assert entry.best
    assert not entry.libraries


AHEAD = terms.difference(terms.KEY, terms.QUERY)
ALIBI = terms.apply("mul", terms.load(0, "fp32", [terms.HEAD]), terms.apply("float", AHEAD))
WINDOW = terms.compared("le", terms.apply("abs", AHEAD), terms.load(1, "int64", []))
SAME = terms.compared("eq", *(terms.load(0, "int32", [x]) for x in (terms.QUERY, terms.KEY)))
STRIPES = terms.all_of(
    terms.compared("lt", AHEAD, terms.constant(20)),
    terms.compared("eq", terms.apply("mod", AHEAD, terms.constant(3)), terms.ZERO),
)
KINDS = {
    "plain": {},
    "causal groups": {"heads": 4, "group": 2, "causal": True, "keys": 70, "dtype": "bf16"},
    "dropout": {"batch": 2, "dropout": True, "mask": Mask("bool", (True, False, False, True), 16)},
    "window": {
        "formula": Formula(bias=ALIBI, cap=2.0).hiding(WINDOW),
        "leaves": (Tensor.dense([Dim(2)], "fp32"), Tensor.dense([], "int64")),
        "sinks": "fp16",
    },
    "documents": {
        "dtype": "fp32",
        "formula": Formula(keep=SAME, bias=terms.where(SAME, terms.NO_BIAS, terms.constant(-1e9))),
        "leaves": (Tensor.dense([Dim(48)], "int32"),),
    },
    "gaps": {"formula": Formula(bias=terms.apply("float", AHEAD)).hiding(STRIPES)},
    "bias": {
        "dtype": "fp32",
        "value_dim": 24,
        "mask": Mask("fp32", (False, True, True, True), 4, True),
    },
}


@pytest.mark.parametrize(
    "kind", ["dropout", *(pytest.param(kind, marks=sweep) for kind in KINDS if kind != "dropout")]
)
def test_right_kernels_pass_the_check(rig, few_configs, kind):
    decoding = problem(heads=4, group=2, queries=1, keys=200)
    for each in (*problem(trains=True, **KINDS[kind]).kernels(), *decoding.kernels()):
        entry = rig.tune(each)
        assert [t.detail for t in entry.trials if t.is_fault] == []
        assert (entry.status, len(entry.trials)) == (Status.COMPLETE, 2)


def test_a_decoding_kernel_with_a_formula_and_fp8_passes_the_check(rig, few_configs):
    formula = Formula(key_factor=terms.load(0, "fp32", [terms.ZERO])).hiding(WINDOW)
    settings = {**KINDS["window"], "formula": formula, "cache": ("e4m3", "int8")}
    (decoding,) = problem(heads=4, group=2, queries=1, keys=200, **settings).kernels()
    entry = rig.tune(decoding)
    assert [t.detail for t in entry.trials if t.is_fault] == []
    assert (decoding.kernel, entry.status, len(entry.trials)) == ("decode", Status.COMPLETE, 2)


@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [
        ("forward", "inner = idx_s * span", "inner = BLOCK_N"),
        pytest.param("forward", "+ tl.log2(total)", "+ tl.log(total)", marks=sweep),
        pytest.param("dq", "dweights - delta", "dweights", marks=sweep),
        ("dkdv", "scaled(dk, SCALE)", "scaled(dk, SCALE * 1.05)"),
        pytest.param("dkdv", "in_keys & (part", "(idx_n != 1) & in_keys & (part", marks=sweep),
    ],
)
def test_a_wrong_kernel_does_not_win(rig, few_configs, monkeypatch, kernel, old, new):
    honest = AttentionTask.candidate

    def planted(subject, config, timed=None):
        candidate = honest(subject, config, timed)
        if config != CONFIGS[0]:
            return candidate
        assert old in candidate.spec.source
        spec = dataclasses.replace(candidate.spec, source=candidate.spec.source.replace(old, new))
        return dataclasses.replace(
            candidate, kernels=(dataclasses.replace(candidate.kernels[0], spec=spec),)
        )

    monkeypatch.setattr(AttentionTask, "candidate", planted)
    entry = rig.tune(problem(kernel=kernel, trains=True))
    assert {t.config: t.outcome for t in entry.trials} == dict(
        zip(CONFIGS, [Outcome.WRONG, Outcome.BEST], strict=True)
    )


@pytest.mark.parametrize("budget", [128 * MIB, 256 * MIB, 1024 * MIB])
@pytest.mark.parametrize("rival", [None, FusedKernel("flash")])
def test_a_large_problem_is_timed_on_a_smaller_one(budget, rival):
    sizes = {"head_dim": 128, "value_dim": 128, "group": 4, "causal": True, "trains": True}
    for each in problem(8, 32, 30_001, 30_001, rival=rival, **sizes).kernels():
        task = task_of(each)
        plan = task.plan(budget)
        assert plan.arena_bytes + task.about(plan.problem).temporary_bytes() <= budget
        assert plan.problem.keys.value % 256 == 30_001 % 256
        assert plan.problem.heads.value % 4 == 0


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not op.is_view and result.dtype != torch.uint8:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("kernel", ["forward", "dq"])
def test_the_library_passes_the_check_as_often_as_it_runs(kernel):
    each = problem(kernel=kernel, trains=True, causal=True, rival=FusedKernel("flash"))
    task = task_of(each)
    operands = operands_of(task)
    assert [operands.wrong_answer(operands.library, []) for _ in range(2)] == [None, None]
    assert "never wrote" in operands.wrong_answer(lambda: None, [None])


def test_the_reference_is_linear_in_the_length():
    for each in problem(1, 1, 2048, 2048, trains=True, dropout=0.1).kernels():
        task = task_of(each)
        with Largest() as largest:
            verify.samples(each, operands_of(task).tensors)
        assert largest.elements <= 2048 * 17


@needs_gpu
@pytest.mark.parametrize(
    "kind",
    [
        {"queries": 40_000, "keys": 40_000},
        {"queries": 1, "keys": 2**17, "trains": False},
        {"queries": 3000, "keys": 3000, "dtype": "tf32", "causal": True},
        {"queries": 3000, "keys": 77, "dtype": "fp32"},
    ],
    ids=["long", "decoding", "tf32", "fp32"],
)
def test_the_check_passes_right_kernels_at_length(rig, few_configs, kind):
    for each in problem(**{"trains": True, "rival": FusedKernel("efficient"), **kind}).kernels():
        assert [trial.detail for trial in rig.tune(each).trials if trial.is_fault] == []


@needs_gpu
@pytest.mark.parametrize("rival", ["flash", "efficient"])
def test_tuning_stays_within_the_memory_budget(rig, rival):
    sizes = {"head_dim": 64, "value_dim": 64, "causal": True, "trains": True}
    first, *rest = problem(4, 16, 4096, 4096, rival=FusedKernel(rival), **sizes).kernels()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    rig.tune(first, rest, memory_budget="200MiB")
    assert torch.cuda.max_memory_reserved() - before <= 200 * MIB
    for entry in entries().values():
        assert entry.best
        assert [trial.detail for trial in entry.trials if trial.outcome is Outcome.WRONG] == []


@sweep
def test_the_check_does_not_follow_the_default_dtype(rig, few_configs):
    torch.set_default_dtype(torch.bfloat16)
    try:
        entry = rig.tune(problem(kernel="dkdv", dtype="fp32", trains=True))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [trial.detail for trial in entry.trials if trial.is_fault] == []


def test_a_kernel_that_spills_serves_if_the_rest_do_not_build(
    rig, few_configs, monkeypatch, launches
):
    failures = iter(
        [BuildFailure(Outcome.HUNG, "planted"), BuildFailure(Outcome.TOO_BIG, "planted")]
    )
    monkeypatch.setattr(Job, "_collect", lambda *_: next(failures))
    with sdpa_kernel(SDPBackend.MATH):
        assert step(rig, launches, trains=False) == ["attention"]


@pytest.mark.parametrize(("library", "expected"), [(2e-3, ["attention"]), (0.5e-3, [])])
def test_pytorch_competes_with_what_the_model_spelled_out(
    rig, few_configs, launches, library, expected
):
    def function(q, k, v, present):
        position = torch.arange(48, device=q.device)
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, (position <= position[:, None]) & present)

    rig.claimed_by_problem = lambda _, is_library: library if is_library else 1e-3
    inputs = randn(1, 4, 48, 16), randn(1, 2, 48, 16), randn(1, 2, 48, 16), randn(48) > -1
    torch.testing.assert_close(rig.compile(function)(*inputs), function(*inputs), atol=2e-3, rtol=0)
    assert [launch.template for launch in launches if launch.template] == expected
    (entry,) = entries().values()
    assert entry.key.problem.endswith("+tril")
    assert [trial.outcome for trial in entry.libraries] == [Outcome.TIMED]
