"""What HIP and the libraries do that neither the emulator nor CUDA does."""

import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, assert_matches_eager
from standin.device import LAUNCH_SECONDS
from standin.pytorch import rocm

from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import CannotCapture, HipFallbackWarning, LaunchFailed
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.runtime import build_pool
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.runtime.hip import rtc
from inductor_rocm.runtime.hip.source import KernelSource
from inductor_rocm.tools.doctor import facts
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tuning.vendor import call, health, probe, support

pytestmark = pytest.mark.rocm_runtime

COUNT = KernelSource(
    name="count",
    parameters={"x": "*i32"},
    threads=64,
    text='#include "core.h"\nKERNEL(64) count(int* x) { x[inductor_rocm::thread_id()] += 1; }\n',
)


@pytest.fixture(scope="module")
def shared(new_machine):
    with new_machine("RX 7900 XTX", "RX 9070 XT", "RX 7900 XT") as machine:
        yield machine


@pytest.fixture
def machine(shared, tmp_path):
    """Three Radeons, of which the first and the last have one chip. rocBLAS is preferred."""
    shared.run(start_afresh, str(tmp_path))
    return shared


def start_afresh(folder):
    os.environ |= {"INDUCTOR_ROCM_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
    device = rocm.device
    device.refuses, device.memory.hidden = lambda kernel: False, 0
    device.memory.total = device.cards[0].target.memory_bytes
    for card in device.cards:
        card.has_atomics = True
    rocm.libraries.seconds["hipblaslt"] = rocm.libraries.seconds["rocblas"]
    torch.cuda.set_device(0)
    torch.manual_seed(0)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="inductor_rocm", fullgraph=True, options=options)


def operands():
    return torch.randn(40, 64).half(), torch.randn(64, 48).half()


def tuned_gemm(**options):
    assert_matches_eager(compiled(torch.mm, **options), torch.mm, *operands())
    ((_, entry),) = Store().entries()
    return entry


def load(source=COUNT):
    arch = rocm.device.card.target.arch
    return GpuRuntime.load_hip(arch=arch, **dataclasses.asdict(source))


# Errors and limits


def refuse_launches():
    x = torch.zeros(64, dtype=torch.int32)
    too_much_lds = dataclasses.replace(COUNT, dynamic_lds_bytes=2**17)
    for source, grid, words in (
        (COUNT, (2**26, 1, 1), "invalid configuration"),
        (too_much_lds, (1, 1, 1), "invalid argument"),
    ):
        with pytest.raises(LaunchFailed, match=f"count: {words}"):
            load(source).run(grid, x)
        torch.mm(*operands())  # it would find the error that was left
    assert not x.any()


def test_a_refused_launch_does_not_fail_the_next_call(machine):
    machine.run(refuse_launches)


def refuse_a_candidate():
    refusals = iter([True])
    rocm.device.refuses = lambda kernel: next(refusals, False)
    entry = tuned_gemm()
    (fault,) = [trial for trial in entry.trials if trial.is_fault]
    assert (fault.outcome, entry.status) == (Outcome.FAILED, Status.COMPLETE)
    assert "Triton Error [HIP]" in fault.detail


def test_a_refused_candidate_takes_no_other_with_it(machine):
    machine.run(refuse_a_candidate)


def tune_beside_a_greedy_process():
    memory = rocm.device.memory
    memory.hidden = memory.total - memory.used - MIB // 2  # less than the flush takes
    refusals = memory.refusals
    entry = tuned_gemm()
    assert memory.refusals > refusals
    assert not [trial for trial in entry.trials if trial.is_fault], entry
    assert (entry.status, "of memory" in entry.reason) == (Status.UNTIMED, True), entry


def test_memory_that_was_reported_free_may_be_gone(machine):
    machine.run(tune_beside_a_greedy_process)


def tune_within_a_budget():
    memory, chip = rocm.device.memory, rocm.device.card.target.chip
    memory.peak = before = memory.used
    entry = tuned_gemm(memory_budget=support.workspace_bytes(chip) + MIB * 17 // 4)
    assert entry.status is Status.COMPLETE
    assert memory.peak - before < MIB * 5 // 8  # the flush alone would take three quarters


def test_the_memory_budget_holds(machine):
    machine.run(tune_within_a_budget)


# PCIe atomics


def lookups(ids, table):
    return F.embedding_bag(ids, table), table[ids[0]] + 1


def look_up(has_atomics):
    rocm.device.cards[2].has_atomics = has_atomics
    torch.cuda.set_device(2)
    model, ids, table = (
        compiled(lookups, kernels="hip"),
        torch.randint(9, (5, 4)),
        torch.randn(9, 8),
    )
    assert_matches_eager(model, lookups, ids, table)
    with pytest.raises(LaunchFailed, match="launch failure"):
        model(ids + 9, table)
    assert ("index" in rocm.device.trap.partition("\n")[0]) == has_atomics, rocm.device.trap


@pytest.mark.parametrize("has_atomics", [True, False])
def test_indices_are_checked_on_any_link(has_atomics, machine):
    machine.run(look_up, has_atomics)


# Two cards


def use_each_card():
    for index in (0, 1):
        with torch.cuda.device(index):
            assert_matches_eager(compiled(torch.mm, kernels="hip"), torch.mm, *operands())
    keys = sorted((entry.key.arch, entry.key.cus) for _, entry in Store().entries())
    assert keys == [("gfx1100", 96), ("gfx1201", 64)]

    count, x = load(), torch.zeros(64, dtype=torch.int32)
    for index in (0, 2, 0):
        with torch.cuda.device(index):
            count.run((1, 1, 1), x)
    assert x.tolist() == [3] * 64
    with torch.cuda.device(1), pytest.raises(LaunchFailed, match="no kernel image"):
        count.run((1, 1, 1), x)


def test_each_card_has_its_own_kernels_and_results(machine):
    machine.run(use_each_card)


# Capture


def capture_a_first_launch():
    count, x, graph = load(), torch.zeros(64, dtype=torch.int32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count.run((1, 1, 1), x)
    assert not x.any()
    graph.replay()
    assert x.tolist() == [1] * 64


def test_a_kernel_is_loaded_during_a_capture(machine):
    machine.run(capture_a_first_launch)


def compile_during_a_capture():
    def model(a, b):
        return torch.mm(a, b).float().softmax(-1)

    (a, b), graph, timings = operands(), torch.cuda.CUDAGraph(), rocm.device.timings
    with torch.cuda.graph(graph):
        result = compiled(model)(a, b)
    a.neg_()
    graph.replay()
    assert_accurate(result, model(a, b), (a.double() @ b.double()).softmax(-1))
    ((_, entry),) = Store().entries()
    assert (rocm.device.timings, "captured" in entry.reason) == (timings, True)


def test_nothing_is_timed_during_a_capture(machine):
    machine.run(compile_during_a_capture)


def capture_a_routed_gemm(on_the_warm_stream):
    rocm.libraries.seconds["hipblaslt"] = LAUNCH_SECONDS / 10
    (a, b), model, warm = operands(), compiled(torch.mm), torch.cuda.Stream()
    with torch.cuda.stream(warm):
        model(a, b)
    assert rocm.libraries.calls[-1] == "hipblaslt"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=warm if on_the_warm_stream else None):
        result = model(a, b)
    graph.replay()
    assert rocm.libraries.calls[-1] == ("hipblaslt" if on_the_warm_stream else "rocblas")
    assert_accurate(result, a @ b, a.double() @ b.double())


@pytest.mark.parametrize("on_the_warm_stream", [False, True])
def test_hipblaslt_does_not_start_during_a_capture(on_the_warm_stream, machine):
    machine.run(capture_a_routed_gemm, on_the_warm_stream)


def capture_with_rocblas_broken():
    def faults(device, dtype, routes, *rest):
        return {route: "it aborts" * (route != "hipblaslt") for route in routes}

    (a, b), model = operands(), compiled(torch.mm, tune="off")
    with mock.patch.object(probe, "faults", faults), mock.patch.object(health, "_known", {}):
        model(a, b)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(CannotCapture, match="stream="):
        model(a, b)


def test_a_capture_never_falls_back_on_a_broken_library(machine):
    machine.run(capture_with_rocblas_broken)


# The BLAS switch


def route_the_first_gemm():
    (a, b), out = operands(), torch.empty(40, 48).half()
    call.routed_matmul(a, b, library="rocblas", out=out)
    torch.addmm(out[0], a, b)
    assert rocm.libraries.calls == ["rocblas", "hipblaslt+bias"]


# The compiler


def compile_with_a_crashing_compiler():
    with pytest.warns(HipFallbackWarning, match=r"(?s)gfx950.*crashed \(Segmentation fault"):
        assert_matches_eager(compiled(F.gelu, kernels="hip"), F.gelu, torch.randn(99))
    assert rocm.device.launches[-1].startswith("triton")
    entry = tuned_gemm()
    crashed = {type(trial.config) for trial in entry.trials if trial.outcome is Outcome.CRASHED}
    assert (crashed, entry.status, bool(entry.best)) == ({HipGemmConfig}, Status.COMPLETE, True)


def test_the_first_routed_gemm_and_a_crashing_compiler_leave_no_mark(new_machine):
    """hipRTC 6.3 does crash for this chip, and the stand-in's is told to."""
    with new_machine("MI350X", STANDIN_CRASHES_FOR="gfx950") as machine:
        machine.run(route_the_first_gemm)
        machine.run(compile_with_a_crashing_compiler)


def lose_the_compiler():
    compiler = rtc.find_rtc("hip")
    build_pool.stop_idle_workers()
    with mock.patch.object(compiler._library, "_name", "libhiprtc-that-is-gone.so"):
        entry = tuned_gemm()
    (fault,) = [trial for trial in entry.trials if trial.is_fault]
    assert "a build process cannot load hipRTC" in fault.detail
    assert (type(fault.config), entry.status) == (HipGemmConfig, Status.COMPLETE)


def test_a_compiler_that_workers_cannot_load_costs_only_its_candidates(machine):
    machine.run(lose_the_compiler)


def examine():
    with tempfile.TemporaryDirectory() as root:
        diagnosis = Diagnosis(facts.gather(Path(root), routes=False))
    (gpu,) = diagnosis.facts.gpus
    assert (gpu.arch, gpu.cus, gpu.can_print) == ("gfx1101", 60, False)
    assert gpu.kernels == {"torch": "", "triton": "", "hip": ""}
    return [finding.trap for finding in diagnosis.findings], diagnosis.facts.triton.version


def test_the_doctor_runs_its_kernels_and_sees_the_link(new_machine):
    with new_machine({"product": "RX 7800 XT", "has_atomics": False}) as machine:
        traps, triton = machine.run(examine)
    assert ("pcie-atomics" in traps) != triton.startswith("3.6")
