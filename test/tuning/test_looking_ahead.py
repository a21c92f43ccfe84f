"""The probe and the builds start before the tuner needs them, and end with the compile."""

import concurrent.futures
import functools
import gc
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
import triton
from harness import DEVICE, assert_matches_eager, randn
from packed_helpers import sampled
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_rocm import templates
from inductor_rocm.cache import probes
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import compile as inductor
from inductor_rocm.compat import triton_build
from inductor_rocm.compat.graphs import graph_modules
from inductor_rocm.compat.rehearsal import rehearsing
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.gemm import choosing
from inductor_rocm.ops.gemm.op import Gemm
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.shapes import dense_problem, packed_problem
from inductor_rocm.runtime.build_pool import BuildFailure, BuildPool
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.runtime.hip.source import KernelSource
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.builder import Builder
from inductor_rocm.tuning.job import Job
from inductor_rocm.tuning.tuner import Tuner
from inductor_rocm.tuning.vendor import health, probe


@pytest.fixture
def asked(monkeypatch):
    """The problems that were foreseen, and the batches that were tuned. Nothing is built."""
    asked = SimpleNamespace(foreseen=set(), batches=[])
    job, tune = Tuner._job, Tuner._tune

    def note_job(tuner, key, task, build, deadline):
        if getattr(build, "func", None) == tuner._build_early:
            asked.foreseen.add(key.problem)
        return job(tuner, key, task, build, deadline)

    def note_batch(tuner, batch, *rest):
        asked.batches.append({key.problem for key in batch})
        tune(tuner, batch, *rest)

    monkeypatch.setattr(Tuner, "_job", note_job)
    monkeypatch.setattr(Tuner, "_tune", note_batch)
    monkeypatch.setattr(BuildPool, "run", lambda *_, **__: BuildFailure(Outcome.NOT_TIMED, "no"))
    return asked


def layer(x, cache, query, key, gate, up):
    cache.index_put_((x.new_ones(len(x), dtype=torch.long).cumsum(0),), x @ key.T)
    x = x @ query.T * cache.sum(0)
    return F.silu(x @ gate.T) * (x @ up.T)


def stem(image, kernel, weight):
    return F.conv2d(image, kernel, padding=1).flatten(1) @ weight.T


def layer_inputs():
    return randn(40, 64), randn(48, 64), randn(64, 64), randn(64, 64), randn(96, 64), randn(96, 64)


def test_a_layer_is_foreseen_and_tuned_as_one_batch(rig, asked):
    """The write into the cache comes before the gated pair, and so does not hinder it."""
    assert_matches_eager(rig.compile(layer), layer, *layer_inputs())
    assert asked.batches == [asked.foreseen]
    assert any(" gates " in problem for problem in asked.foreseen)


@pytest.mark.parametrize(("tune", "problems"), [("quick", 2), ("full", 4)])
def test_packed_siblings_of_a_few_rows_are_timed_apart_only_in_full(rig, asked, tune, problems):
    formats, tensors = zip(*(sampled("int4", n, 256) for n in (64, 32, 16)), strict=True)

    def project(x, y, stored):
        first, *siblings = (weight(*own) for weight, own in zip(formats, stored, strict=True))
        return F.linear(y, first), *(F.linear(x, each) for each in siblings)

    rig.compile(project, tune=tune)(randn(1, 256), randn(1, 256), tensors)
    assert (asked.batches[0], len(asked.foreseen)) == (asked.foreseen, problems)


def test_a_failed_build_is_replaced_while_an_earlier_problem_still_builds(rig, monkeypatch):
    first, second = (dense_problem((40, n, 512), "fp16", "rr", bias=False) for n in (48, 80))
    builds, submit = [], Builder.submit

    def planted(builder, spec):
        """The first problem's three candidates fail only once the second's one is replaced."""
        builds.append(concurrent.futures.Future())
        if len(builds) == 4:
            builds[3].set_result(BuildFailure(Outcome.FAILED, "planted"))
        for held in builds[:3] if len(builds) == 7 else ():
            held.set_result(BuildFailure(Outcome.FAILED, "planted"))
        return builds[-1] if len(builds) <= 4 else submit(builder, spec)

    monkeypatch.setattr(Builder, "submit", planted)
    assert rig.tune(first, [second], time_budget=60).status is Status.COMPLETE


@pytest.mark.parametrize("held", [0, 1, 2])
def test_as_many_configs_are_tried_however_their_failures_are_spread(rig, held, monkeypatch):
    builds = []

    def failing(builder, spec):
        """Some of the first three end only once another has been replaced."""
        builds.append(concurrent.futures.Future())
        for build in builds[held if len(builds) <= 3 else 0 :]:
            if not build.done():
                build.set_result(BuildFailure(Outcome.TOO_BIG, "planted"))
        return builds[-1]

    monkeypatch.setattr(Builder, "submit", failing)
    rig.tune(dense_problem((40, 48, 512), "fp16", "rr", bias=False))
    assert len(builds) == 3 + 8


@pytest.mark.parametrize("failing", ["hip", "all"])
def test_packed_siblings_are_timed_apart_if_no_stream_serves_them(rig, failing, monkeypatch):
    formats, tensors = zip(*(sampled("int4", n, 256) for n in (64, 32, 16)), strict=True)
    batches, collect, tune = [], Job._collect, Tuner._tune

    def planted(job, config):
        fails = job.problem.siblings and (failing == "all" or str(config).startswith("hip"))
        return BuildFailure(Outcome.FAILED, "planted") if fails else collect(job, config)

    def project(x, stored):
        layers = zip(formats, stored, strict=True)
        return [F.linear(x, weight(*own, dtype=x.dtype)) for weight, own in layers]

    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 1)})
    monkeypatch.setattr("inductor_rocm.tuning.job._MAX_REPLACEMENTS", 0)
    monkeypatch.setattr(Job, "_collect", planted)
    monkeypatch.setattr(Tuner, "_tune", lambda *a: batches.append(len(a[1])) or tune(*a))
    assert_matches_eager(rig.compile(project), project, randn(1, 256) / 8, tensors)
    assert batches == [1, 3]


def test_references_take_one_thread_and_leave_other_threads_their_count(rig, monkeypatch):
    seen, samples, before = [], verify.samples, torch.get_num_threads()

    def noting(*args):
        with concurrent.futures.ThreadPoolExecutor(1) as new:
            seen.extend([torch.get_num_threads(), new.submit(torch.get_num_threads).result()])
        return samples(*args)

    monkeypatch.setattr(verify, "samples", noting)
    torch.set_num_threads(3)
    try:
        rig.tune(dense_problem((40, 48, 512), "fp16", "rr", bias=False))
        assert (seen, torch.get_num_threads()) == ([1, 3], 3)
    finally:
        torch.set_num_threads(before)


def test_an_outer_product_is_neither_tuned_nor_probed_for(rig, asked):
    def rotated(x, weight, positions, frequencies):
        return x @ weight.T @ weight * (positions @ frequencies).cos()

    angles = randn(40, 1, dtype=torch.float32), randn(1, 64, dtype=torch.float32)
    assert_matches_eager(rig.compile(rotated), rotated, randn(40, 64), randn(48, 64), *angles)
    assert not any("fp32" in problem for problem in asked.foreseen.union(*asked.batches))
    assert [each["dtype"] for each in rig.probe.requests] == ["fp16"]


def test_full_collections_wait_for_the_end_of_a_compile(rig, asked, monkeypatch):
    seen, before = [], gc.get_threshold()
    monkeypatch.setattr(Gemm, "prepare", lambda *_: seen.append(gc.get_threshold()))
    rig.compile(torch.mm)(randn(40, 64), randn(64, 48))
    assert seen[-1][:2] == before[:2]
    assert seen[-1][2] > 10**6
    assert gc.get_threshold() == before


def test_every_op_is_foreseen_at_once(rig, asked):
    inputs = randn(24, 16, 4, 4), randn(16, 16, 3, 3), randn(32, 256)
    assert_matches_eager(rig.compile(stem), stem, *inputs)
    assert (len(asked.batches), set().union(*asked.batches)) == (2, asked.foreseen)
    assert len(rig.probe.requests) == 1


def test_convolutions_are_foreseen_in_the_format_that_inductor_will_keep(rig, asked):
    def two_layers(image, first, second):
        return F.conv2d(F.conv2d(image, first, padding=1).relu(), second)

    inputs = randn(1, 16, 8, 8), randn(32, 16, 3, 3), randn(16, 32, 3, 3)
    assert_matches_eager(rig.compile(two_layers, conv="templates"), two_layers, *inputs)
    assert set().union(*asked.batches) == asked.foreseen
    assert all("channels_last" in problem for problem in asked.foreseen)


def test_adapters_in_fp32_are_foreseen_as_siblings_under_autocast(rig, asked):
    def project(x, weights):
        with torch.autocast(DEVICE, x.dtype):
            return [x @ w + x.float() @ down @ up * 2 for w, down, up in weights]

    weights = [(randn(136, n), randn(136, 16).float(), randn(16, n).float()) for n in (64, 32)]
    rig.compile(project)(randn(70, 136), weights)
    assert asked.batches[0] == asked.foreseen  # no fused kernel is built, so more is asked later
    assert any(" | 16 " in problem for problem in asked.foreseen)


def test_attention_that_is_written_out_is_one_problem(rig, asked):
    def attend(q, k, v):
        return (torch.tanh(q @ k.mT / 8) * 2).softmax(-1) @ v

    assert_matches_eager(rig.compile(attend), attend, *(randn(1, 2, 48, 16) for _ in "qkv"))
    assert (asked.batches, len(asked.foreseen)) == ([asked.foreseen], 1)


def test_the_backward_pass_is_foreseen_with_the_forward_pass(rig, asked):
    out = rig.compile(torch.mm)(randn(40, 64).requires_grad_(), randn(64, 48).requires_grad_())
    foreseen = set(asked.foreseen)
    out.backward(torch.ones_like(out))
    assert (len(foreseen), set().union(*asked.batches)) == (3, foreseen)


def test_foreseeing_leaves_no_size_unaccounted_for(rig, asked):
    def first_rows(q, count):
        return F.scaled_dot_product_attention(q, q, q)[:, :, : count.item()] * 2

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        inputs = randn(1, 2, 48, 16), torch.tensor(5)
        assert_matches_eager(rig.compile(first_rows), first_rows, *inputs)


def test_a_rehearsal_changes_only_copies_of_a_graphs_branches():
    def branches(flag, x):
        return torch.cond(flag, torch.sin, torch.cos, (x,))

    real = make_fx(branches, tracing_mode="fake")(torch.tensor(True), torch.ones(2))
    with rehearsing(real.graph) as copy:
        copied, own = ({each.graph for each in graph_modules(x)} for x in (copy, real))
    assert (len(copied), copied & own) == (3, set())


def test_nothing_starts_without_time_to_tune(rig, monkeypatch):
    started = []
    monkeypatch.setattr(BuildPool, "run", lambda *args, **_: started.append(args))
    assert_matches_eager(
        rig.compile(torch.mm, time_budget=0), torch.mm, randn(40, 64), randn(64, 48)
    )
    assert (started, rig.probe.requests) == ([], [])


@pytest.mark.parametrize(("budget", "is_probed"), [(None, True), (60, False)])
def test_the_forward_passes_budget_is_not_spent_on_the_backward_probe(
    rig, begun, budget, is_probed
):
    with pytest.raises(Exception, match="division by zero"):
        rig.compile(torch.nn.Conv2d(4, 4, 3).to(DEVICE), time_budget=budget)(
            torch.ones(1, 4, 8, 8, device=DEVICE)
        )
    assert [("conv backward" in routes) for routes, _ in begun] == [is_probed]


def test_a_failure_to_foresee_costs_only_time(rig, asked, monkeypatch, failed_guesses):
    def chain(x, first, second):
        return (x @ first).sin() @ second

    monkeypatch.setattr(choosing, "later_matmuls", lambda *_: 1 / 0)
    assert_matches_eager(rig.compile(chain), chain, randn(40, 64), randn(64, 48), randn(48, 32))
    assert (len(asked.foreseen), len(asked.batches)) == (0, 2)
    assert len(failed_guesses) == 3  # from the joint graph, and at each matmul
    failed_guesses.clear()


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_halves_of_a_later_matmul_are_foreseen(rig, asked, has_bias):
    """As in Phi-3, and in the GEGLU of Stable Diffusion's UNet."""

    def mlp(x, first, both, bias):
        gate, up = F.linear(F.linear(x, first), both, bias).chunk(2, -1)
        return F.gelu(gate) * up

    inputs = randn(40, 64), randn(64, 64), randn(192, 64) / 64, randn(192) if has_bias else None
    assert_matches_eager(rig.compile(mlp), mlp, *inputs)
    assert asked.batches == [asked.foreseen]
    assert any(" gates " in problem for problem in asked.foreseen)


def test_a_gated_pair_is_foreseen_where_the_length_is_dynamic(rig, asked):
    def mlp(x, first, gate, up):
        x = F.linear(x, first)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    inputs = randn(2, 40, 64), randn(64, 64) / 8, randn(96, 64) / 8, randn(96, 64) / 8
    torch._dynamo.mark_dynamic(inputs[0], 1)
    assert_matches_eager(rig.compile(mlp), mlp, *inputs)
    assert asked.batches == [asked.foreseen]
    assert any(" gates " in problem for problem in asked.foreseen)


@pytest.fixture
def begun(monkeypatch):
    """The probes' processes. The compile fails where it would start to trace."""
    begun, begin = [], probe.begin
    monkeypatch.setattr(probe, "begin", lambda *args: begun.append(begin(*args)) or begun[-1])
    monkeypatch.setattr(inductor, "compile_extended", lambda *_, **__: 1 / 0)
    return begun


def fail_to_compile(rig, function, **options):
    with pytest.raises(Exception, match="division by zero"):
        rig.compile(function, **options)(randn(64, 64), randn(64, 64))


def test_the_probe_starts_before_tracing_and_ends_with_a_failed_compile(rig, begun):
    rig.probe.plant(start="hangs")
    fail_to_compile(rig, torch.mm)
    ((_, child),) = begun
    assert not psutil.pid_exists(child._process.pid)
    assert not health._known  # what was abandoned is not held against the libraries


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (torch.add, {}),
        (torch.mm, {"blas": "none"}),
        (torch.mm, {"tune": "off", "kernels": "triton"}),
        (torch.mm, {"memory_budget": "64MiB"}),
    ],
)
def test_no_probe_starts_that_is_needless_or_over_budget(rig, begun, function, options):
    fail_to_compile(rig, function, **options)
    assert not begun


def test_a_probe_that_nothing_waited_for_is_saved(rig):
    def outer_product(a, b):
        return a @ b

    for _ in range(2):
        assert_matches_eager(rig.compile(outer_product), outer_product, randn(8, 1), randn(1, 8))
        rig.probe.forget()
    assert (len(rig.probe.requests), len(Store().ids(probes.SUFFIX))) == (1, 1)


def test_a_needed_build_goes_before_foreseen_ones_and_none_is_repeated(monkeypatch):
    order, is_running, may_end = [], threading.Event(), threading.Event()

    def run(pool, name, *_, **__):
        order.append(name)
        is_running.set()
        may_end.wait(60)

    monkeypatch.setattr(BuildPool, "run", run)
    first, second, third, needed = (SimpleNamespace(resources=name) for name in "abcd")
    with Builder(1) as builder:
        for spec in (first, second, third, second):
            builder.foresee(spec)
        is_running.wait(60)
        builds = [builder.submit(spec) for spec in (first, needed, third)]
        may_end.set()
        concurrent.futures.wait([*builds, builder.foresee(second)])
    assert order == [*"adcb"]


def test_a_candidate_is_loaded_from_the_files_that_its_worker_wrote(rig, monkeypatch):
    monkeypatch.setattr(triton, "compile", lambda *_, **__: pytest.fail("it was built again"))
    entry = rig.tune(dense_problem((40, 48, 512), "fp16", "rr", bias=False))
    assert len([trial for trial in entry.trials if trial.config and trial.seconds]) == 3


def test_a_worker_takes_its_parents_hash_of_triton(monkeypatch):
    monkeypatch.setattr(triton_build, "warm_up", lambda: "the parent's")
    ask = functools.partial(eval, "__import__('triton').runtime.cache.triton_key()")
    with Builder(1) as builder:
        assert builder._with_triton(ask) == "the parent's"


def test_hip_kernels_that_differ_only_in_their_text_are_both_built(monkeypatch):
    monkeypatch.setattr(BuildPool, "run", lambda _, call, *__: call.__self__.source.text)
    sources = (KernelSource(name="kernel", parameters={}, threads=64, text=each) for each in "ab")
    with Builder(1) as builder:
        builds = [builder.submit(HipSpec(each, "gfx942", None, None)) for each in sources]
        assert [build.result() for build in builds] == ["a", "b"]


def test_packed_configs_share_the_parsing_of_their_template():
    runtime = EmulatedRuntime.of(find_target("gfx1100"))
    task = PackedTask(packed_problem((64, 256, 256), "bf16", "int4"), runtime)
    before = templates._compiled.cache_info().misses
    sources = {task.launches(config)[0].template.source for config in task.triton_configs()[:12]}
    assert len({*map(templates.parsed, sources)}) > 1
    assert templates._compiled.cache_info().misses <= before + 1
