"""Which library computes a product, and that a broken one is survived."""

import contextlib
import dataclasses
import hashlib
import json
import re
import threading
import time
import warnings

import pytest
import torch
from harness import (
    DEVICE,
    ROOT,
    assert_accurate,
    assert_matches_eager,
    assert_trains_like_eager,
    needs_gpu,
    python,
    randn,
)
from rig import TARGET, TORCH_DEVICE, PlantedRuntime, task_of
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from inductor_rocm import cli
from inductor_rocm.cache import probes, render
from inductor_rocm.cache.entry import LIBRARIES, Outcome
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import ir
from inductor_rocm.errors import UnusableLibraryWarning
from inductor_rocm.heuristics.targets import MIB, find_target
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.options import Options, parse_options
from inductor_rocm.tuning.keys import cache_key
from inductor_rocm.tuning.tuner import Tuner
from inductor_rocm.tuning.vendor import call, health, probe, support

pytestmark = [
    pytest.mark.usefixtures("rocblas_preferred"),
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a GPU build of torch"),
]

PROBLEM = dense_problem((40, 48, 64), "fp16", "rr", bias=False)
BIASED = dense_problem((40, 48, 64), "fp16", "rc", bias=True)
SLOW_KERNELS = dict.fromkeys(range(3), 9e-5)
LT, PLAIN = (support.title(name, TARGET.chip) for name in LIBRARIES)


fusing_bias = pytest.mark.usefixtures("fused_bias")


@pytest.fixture
def fused_bias(monkeypatch):
    """`addmm` takes a vector bias to hipBLASLt although rocBLAS is preferred."""
    monkeypatch.setenv("DISABLE_ADDMM_CUDA_LT", "0")


def libraries_run(compiled, calls, function=torch.mm):
    a, b = randn(40, 64), randn(64, 48)
    compiled(a, b)
    calls.clear()
    assert_matches_eager(compiled, function, a, b)
    return list(calls)


def routes(problem=PROBLEM, target=TARGET, **options):
    task = task_of(problem, PlantedRuntime(TORCH_DEVICE, target), **options)
    return Tuner(task.options, Store()).rivals(task)


def saved_probes():
    return [Store().path(name, probes.SUFFIX) for name in Store().ids(probes.SUFFIX)]


@pytest.mark.parametrize(
    ("lt", "ours", "routed", "words"),
    [
        (1e-5, 9e-5, ["hipblaslt"], f"{LT}: it took 10.0 us against 20.0 us for {PLAIN} and 90.0"),
        (1.8e-5, 9e-5, [], f"{PLAIN}: it took 20.0 us against 18.0 us for {LT}"),  # too close
        (1e-5, 1.5e-5, ["hipblaslt"], LT),  # beating PyTorch's choice is not enough
        (1e-5, 0.9e-5, [], None),
    ],
)
def test_the_fastest_of_all_runs(lt, ours, routed, words, rig, launches, calls, monkeypatch):
    reasons, library_call = [], ir.library_call
    monkeypatch.setattr(
        ir, "library_call", lambda f, why: reasons.append(why) or library_call(f, why)
    )
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "hipblaslt": lt, 0: ours}
    assert libraries_run(rig.compile(torch.mm), calls) == routed
    assert bool(launches.gemms) == (words is None)
    assert [reason[: len(words)] for reason in reasons] == [words] * bool(words)
    ((_, entry),) = Store().entries()
    assert re.search(rf"hipblaslt +{lt * 1e6:.1f} us", render.format_entry(entry))


@fusing_bias
def test_a_layer_and_its_gradients_each_get_their_own_library(rig, calls, monkeypatch):
    def stopwatch(runtime, flush, planted=PlantedRuntime.stopwatch):
        is_weight_gradient = rig.task.problem.layout[0] == "c"
        rig.claimed_seconds["hipblaslt"] = 1e-5 if is_weight_gradient else 3e-5
        return planted(runtime, flush)

    monkeypatch.setattr("rig.PlantedRuntime.stopwatch", stopwatch)
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 1)})
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "rocblas": 1e-5}
    layer = torch.nn.Linear(64, 48).to(DEVICE).half()
    compiled = rig.compile(layer)
    for _ in range(2):
        calls.clear()
        assert_trains_like_eager(compiled, layer, randn(40, 64))
    assert calls == ["rocblas", "hipblaslt"]  # and the input's gradient is left to PyTorch


def test_the_libraries_race_though_no_kernel_of_ours_builds(rig, monkeypatch):
    monkeypatch.setattr("inductor_rocm.tuning.job._MAX_REPLACEMENTS", 0)
    rig.faults = dict.fromkeys(range(3), "does not compile")
    rig.claimed_seconds = {"library": 2e-5, "hipblaslt": 1e-5}
    entry = rig.tune(PROBLEM)
    assert (entry.best, entry.library.library) == (None, "hipblaslt")
    assert rig.tune(PROBLEM).created == entry.created


@pytest.mark.parametrize("wrong", LIBRARIES)
def test_a_library_that_is_wrong_loses_and_condemns_nobody(wrong, rig, calls, monkeypatch):
    def product(a, b, bias, out, *factors, honest=call._matmul):
        honest(a, b, bias, out, *factors)
        out[-1] += call.preferred() == wrong

    monkeypatch.setattr(call, "_matmul", product)
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "hipblaslt": 1e-5}
    assert libraries_run(rig.compile(torch.mm), calls) == ["hipblaslt"] * (wrong == "rocblas")
    ((_, entry),) = Store().entries()
    (fault,) = [trial for trial in entry.trials if trial.is_fault]
    assert (fault.config, fault.library or "rocblas", fault.outcome) == (None, wrong, Outcome.WRONG)


@pytest.mark.parametrize(
    ("option", "variable", "plain", "biased"),
    [
        ("auto", None, (None, "hipblaslt"), (None, "rocblas")),
        ("auto", "1", ("hipblaslt",), ("hipblaslt",)),
        ("auto", "0", (None,), ("rocblas",)),
        ("rocblas", "1", (None,), ("rocblas",)),
        ("hipblaslt", "0", ("hipblaslt",), ("hipblaslt",)),
        ("none", "1", (), ()),
    ],
)
@fusing_bias
def test_the_option_and_the_variable_narrow(option, variable, plain, biased, rig, monkeypatch):
    if variable:
        monkeypatch.setenv("TORCH_BLAS_PREFER_HIPBLASLT", variable)
    assert (routes(blas=option).names, routes(BIASED, blas=option).names) == (plain, biased)
    assert len(rig.probe.requests) == (option != "none")


@pytest.mark.parametrize("tune", ["off", "quick"])
def test_only_the_library_that_was_asked_for_is_called(tune, rig, calls):
    rig.claimed_seconds = SLOW_KERNELS | {"library": 1e-5, "hipblaslt": 2e-5}
    compiled = rig.compile(torch.mm, blas="hipblaslt", tune=tune)
    assert_matches_eager(compiled, torch.mm, randn(40, 64), randn(64, 48))
    assert set(calls) == {"hipblaslt"}
    assert libraries_run(compiled, calls) == ["hipblaslt"]
    keys = {cache_key(task_of(PROBLEM, blas=name)) for name in ("auto", *LIBRARIES)}
    assert len(keys) == 3


def test_an_unusable_choice_warns_once_and_falls_back(rig):
    rig.probe.plant(hipblaslt="PyTorch refuses it")
    with pytest.warns(UnusableLibraryWarning, match="'hipblaslt' is ignored.*refuses it") as caught:
        assert routes(blas="hipblaslt").names == routes(blas="hipblaslt").names == (None,)
    assert len(caught) == 1


@contextlib.contextmanager
def preferring_ck(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(call, "switch_value", lambda: "ck")
        yield


@contextlib.contextmanager
def with_tunable_op(monkeypatch):
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: True)
    yield


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (preferring_ck, "the user chose it"),
        (with_tunable_op, "TunableOp"),
        (lambda _: inductor_config.patch(cpp_wrapper=True), "cpp_wrapper"),
    ],
)
def test_the_users_own_arrangement_is_left_alone(setting, words, rig, monkeypatch):
    key = cache_key(task_of(PROBLEM))
    with setting(monkeypatch):
        assert routes().names == routes(BIASED).names == (None,)
        assert words in routes().note
        assert cache_key(task_of(PROBLEM)) != key


@pytest.mark.parametrize("tune", ["off", "quick"])
@pytest.mark.parametrize("broken", [["rocblas"], LIBRARIES])
def test_a_library_that_aborts_is_never_called(broken, tune, rig, launches, calls):
    rig.probe.plant(**dict.fromkeys(broken, "aborts"))
    rig.claimed_seconds = SLOW_KERNELS | {"library": 1e-5}
    compiled = rig.compile(torch.mm, tune=tune)
    with pytest.warns(UnusableLibraryWarning, match="Aborted: rocBLAS error: Cannot read"):
        assert_matches_eager(compiled, torch.mm, randn(40, 64), randn(64, 48))
    assert set(calls) == {*LIBRARIES} - {*broken}
    assert len(launches.gemms) == (len(broken) == 2)
    assert libraries_run(compiled, calls) == ["hipblaslt"] * (len(broken) == 1)


@fusing_bias
def test_a_bias_is_kept_from_a_broken_hipblaslt(rig):
    rig.probe.plant(hipblaslt="aborts", own="aborts")
    assert routes().names == (None,)
    with pytest.warns(UnusableLibraryWarning, match=f"use {PLAIN} instead"):
        assert routes(BIASED).names == ("rocblas",)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_an_8_bit_product_has_one_route_or_none(dtype, rig):
    problem = dense_problem((48, 48, 64), dtype, "rc", bias=False)
    assert routes(problem, blas="rocblas").names == (None,)
    assert cli.main(["cache", "clear"]) == 0
    rig.probe.plant(own="aborts")
    assert routes(problem).names == ()
    assert [(each["dtype"], each["routes"]) for each in rig.probe.requests] == [
        (dtype, ["own"])
    ] * 2


def test_a_probe_is_remembered_until_it_is_damaged_or_cleared(rig, monkeypatch):
    def probes_of_a_new_process():
        before = len(rig.probe.requests)
        rig.probe.forget()
        assert routes().names == routes().names == (None,)
        return len(rig.probe.requests) - before

    monkeypatch.setattr(probe, "CHECK_TIMEOUT_SECONDS", 1)
    rig.probe.plant(hipblaslt="hangs")
    assert [probes_of_a_new_process() for _ in range(2)] == [2, 0]  # one more after the hang
    (path,) = saved_probes()
    sound = path.read_text()
    assert "it hung" in sound
    rig.probe.plant(hipblaslt="no kernel")
    for damage in ("", sound[:-9], "[]", sound.replace('"own"', '"x"'), sound.replace('""', "0")):
        path.write_text(damage)
        assert [probes_of_a_new_process() for _ in range(2)] == [2, 0]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert probes_of_a_new_process() == 2
    assert cli.main(["cache", "clear"]) == 0
    assert not saved_probes()


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"start": "aborts"}, "did not start"),
        ({"start": "crowded"}, "too little free memory"),
        ({"rocblas": "is killed"}, "killed"),
        ({"rocblas": "HIPBLAS_STATUS_ALLOC_FAILED"}, "out of memory"),
    ],
)
def test_the_machines_trouble_is_not_held_against_a_library(faults, words, rig):
    rig.probe.plant(**faults)
    tuner = Tuner(Options(), Store())
    found = tuner.rivals(task_of(PROBLEM, rig.runtime))
    assert (found.names, tuner.is_provisional, saved_probes()) == ((), True, [])
    assert words in found.note


def test_a_result_from_before_the_probe_is_tuned_again(rig):
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "hipblaslt": 1e-5}
    rig.free_bytes = 512 * MIB
    assert (rig.tune(PROBLEM).libraries, rig.tuner.is_provisional) == ([], True)
    rig.free_bytes = 2**30
    assert (rig.tune(PROBLEM).library.library, rig.tuner.is_provisional) == ("hipblaslt", False)


def test_an_imported_winner_that_is_broken_here_is_not_called(rig, calls):
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "hipblaslt": 1e-5}
    assert rig.tune(PROBLEM).library.library == "hipblaslt"
    saved_probes()[0].unlink()
    rig.probe.plant(hipblaslt="aborts")
    rig.rounds = 0
    assert (libraries_run(rig.compile(torch.mm), calls), rig.rounds) == ([], 0)


@pytest.mark.parametrize("budget", [{"memory_budget": "512MiB"}, {"time_budget": 5}])
def test_a_probe_that_the_budget_cannot_hold_is_not_started(budget, rig):
    tuner = Tuner(parse_options(budget), Store())
    found = tuner.rivals(task_of(PROBLEM, rig.runtime, **budget))
    assert (found.names, tuner.is_provisional, rig.probe.requests) == ((), True, [])
    assert next(iter(budget)) in found.note
    assert routes().names == routes(**budget).names == (None, "hipblaslt")


@pytest.mark.parametrize("tune", ["off", "quick"])
@pytest.mark.parametrize("lack", ["memory", "budget", "time", "killed"])
def test_the_template_serves_until_a_probe_has_run(lack, tune, rig, launches, calls):
    rig.claimed_seconds = SLOW_KERNELS | {"library": 2e-5, "hipblaslt": 3e-5}
    budget = {"budget": {"memory_budget": "512MiB"}, "time": {"time_budget": 9}}.get(lack, {})
    rig.free_bytes = 512 * MIB if lack == "memory" else rig.free_bytes
    rig.probe.plant(**({"rocblas": "is killed"} if lack == "killed" else {}))
    a, b = randn(40, 64), randn(64, 48)
    assert_matches_eager(rig.compile(torch.mm, tune=tune, **budget), torch.mm, a, b)
    assert (len(launches.gemms), calls) == (1, [])

    rig.free_bytes = 2**30
    rig.probe.plant()
    if budget:  # another run, with room for a probe
        rig.tune(PROBLEM)
    assert_matches_eager(rig.compile(torch.mm, tune=tune, **budget), torch.mm, a, b)
    assert len(launches.gemms) == 1  # so the first graph did not come back from Inductor's cache


@pytest.mark.parametrize("dtype", ["fp16", "tf32", "int8", "fp8"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_that_is_named_waits_for_its_probe_too(library, dtype, rig):
    problem = dense_problem((48, 48, 64), dtype, "rc", bias=False)
    with pytest.warns(UnusableLibraryWarning, match=f"'{library}' takes effect once") as caught:
        assert [routes(problem, blas=library, time_budget=1).names for _ in range(2)] == [()] * 2
    assert len(caught) == 1


def test_the_users_own_arrangement_waits_for_its_probe_too(rig, monkeypatch):
    for setting in (preferring_ck, with_tunable_op):
        with setting(monkeypatch):
            assert routes(time_budget=1).names == ()


def test_a_finding_of_the_first_release_still_opens(rig):
    subject = f"fp16 on {TARGET.product} ({TARGET.arch}), torch {torch.__version__}"
    names = ("hipblaslt", "rocblas", "own")
    facts = subject, names, "rocblas", health.visible_gpus(), health._installation()
    path = Store().path(hashlib.sha256(ascii(facts).encode()).hexdigest()[:32], probes.SUFFIX)
    document = {"format": "inductor-rocm-blas-probe", "version": 1, "subject": subject}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document | {"faults": dict.fromkeys(names, "")}))
    assert (routes(time_budget=1).names, rig.probe.requests) == ((None, "hipblaslt"), [])


def test_the_time_budget_ends_a_probe(rig, monkeypatch):
    monkeypatch.setattr("inductor_rocm.tuning.vendor.prober.PROBE_SECONDS", 0)
    rig.probe.plant(hipblaslt="hangs")
    start = time.monotonic()
    assert "time budget" in routes(time_budget=0.5).note
    assert time.monotonic() - start < 5
    assert not saved_probes()


@pytest.mark.parametrize(
    ("arch", "rocm", "dtype", "names"),
    [
        ("gfx1100", "6.2.41134", "fp16", (None,)),
        ("gfx1100", "6.3.42131", "fp16", (None, "hipblaslt")),
        ("gfx1151", "6.4.1", "bf16", (None,)),
        ("gfx1102", "7.2.0", "fp32", (None, "hipblaslt")),  # unlisted, so the probe decides
        ("gfx1030", "7.2.0", "fp16", (None,)),
        ("gfx90a", "7.2.0", "fp16", (None,)),
        ("gfx90a", "7.2.0", "bf16", (None, "hipblaslt")),
    ],
)
def test_where_hipblaslt_competes(arch, rocm, dtype, names, rig, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", rocm)
    assert routes(dataclasses.replace(PROBLEM, dtype=dtype), find_target(arch)).names == names


def test_the_workspaces_are_pytorchs(monkeypatch):
    def mib(arch):
        return support.workspace_bytes(find_target(arch).chip) / MIB

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    assert [*map(mib, ("gfx1100", "gfx90a", "gfx942", "gfx950"))] == [108, 108, 204, 204]
    monkeypatch.setenv("HIPBLAS_WORKSPACE_CONFIG", ":4096:2:1024:1")
    monkeypatch.setenv("HIPBLASLT_WORKSPACE_SIZE", "2048")
    assert mib("gfx942") == 11


def test_the_preference_is_restored_after_an_error_and_among_threads(monkeypatch):
    a, out = randn(8, 8), randn(8, 8)
    with pytest.raises(RuntimeError):
        call.matmul("hipblaslt", a, a[:4], None, out)
    strays = []

    def product(library, *rest):
        time.sleep(1e-4)
        strays.extend({call.preferred()} - {library})

    def work(library):
        for _ in range(100):
            call.routed_matmul(library, None, library=library, out=out)
            strays.extend({call.preferred()} - {"rocblas"})

    monkeypatch.setattr(call, "_matmul", product)
    threads = [threading.Thread(target=work, args=[name]) for name in LIBRARIES * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not strays


def family(a, b, bias, flag):
    batches = a.expand(2, -1, -1), b.expand(2, -1, -1)
    return (
        torch.addmm(bias, a, b),
        torch.addmm(bias[:1], a[:1], b, alpha=2, beta=0.5),
        torch.addmm(bias * torch.nan, a, b, alpha=0.25, beta=0),
        torch.baddbmm(bias, *batches),
        torch.bmm(*batches),
        torch.cond(flag, lambda a, b: a @ b, lambda a, b: -a @ b, (a, b)),
    )


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_op_can_be_routed(library, rig, calls):
    (other,) = {*LIBRARIES} - {library}
    call.prefer(other)
    a, b, bias = randn(40, 64), randn(64, 48), randn(48)
    torch._dynamo.mark_dynamic(a, 0)
    compiled = rig.compile(family, blas=library, tune="off")
    assert_matches_eager(compiled, family, a, b, bias, torch.tensor(True, device=DEVICE))
    assert (calls, call.preferred()) == ([library] * 6, other)
    call.prefer("rocblas")


RELOAD = """
import pytest, torch
from harness import assert_matches_eager, randn
from rig import Rig
from torch._dynamo.utils import counters
from inductor_rocm.tuning.vendor import call
call.prefer("rocblas")
product = call._matmul
call._matmul = lambda *args: print(call.preferred()) or product(*args)
compiled = Rig(pytest.MonkeyPatch()).compile(torch.mm, blas="hipblaslt", tune="off")
assert_matches_eager(compiled, torch.mm, randn(40, 64), randn(64, 48))
print(counters["inductor"]["fxgraph_cache_hit"], call.preferred())
"""


def test_a_routed_graph_is_reloaded_by_a_new_process(rig):
    counters.clear()
    rig.compile(torch.mm, blas="hipblaslt", tune="off")(randn(40, 64), randn(64, 48))
    assert counters["inductor"]["fxgraph_cache_miss"] == 1
    done = python("-c", RELOAD, cwd=ROOT / "test" / "tuning")
    assert done.stdout.split() == ["hipblaslt", "1", "rocblas"]


@needs_gpu
def test_a_routed_call_is_captured(rig, calls):
    compiled = rig.compile(torch.mm, blas="hipblaslt", tune="off", mode="reduce-overhead")
    for _ in range(5):
        a, b = randn(40, 64), randn(64, 48)
        assert_accurate(compiled(a, b), a @ b, a.double() @ b.double())
    assert calls == ["hipblaslt"] * 2  # to warm up, and to be captured


@needs_gpu
def test_the_real_probe_and_race(launches):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnusableLibraryWarning)
        entry = Tuner(Options(), Store()).result(task_of(BIASED))
    assert [trial.outcome for trial in entry.libraries] == [Outcome.TIMED] * 2
