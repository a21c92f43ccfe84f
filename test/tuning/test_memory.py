"""The memory budget, and how a timing is fitted into it."""

import dataclasses
import gc
import random
import types

import pytest
import torch
from harness import DEVICE, assert_matches_eager, needs_gpu, operands_of, randn
from rig import task_of

from inductor_rocm.cache.entry import Status
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics.targets import GIB, MIB, find_target
from inductor_rocm.ops.gemm.operands import GemmOperands
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.tuning import generated
from inductor_rocm.tuning.plan import SLACK_BYTES
from inductor_rocm.tuning.tensors import Dim, Operand

RADEON = find_target("RX 7700 XT")


def on_a_radeon(problem):
    return task_of(problem, EmulatedRuntime.of(RADEON), kernels="triton")


@pytest.mark.parametrize(
    ("machine", "usable_gib"),
    [
        ({}, 12),
        ({"free": 3}, 3),  # other processes hold the rest
        (
            {"free": 1, "reserved": 8, "active": 5, "split": 1},
            3,
        ),  # whole cached blocks are reusable
        ({"free": 8, "reserved": 4, "active": 4, "fraction": 0.5}, 2),
        ({"free": 4, "reserved": 8, "active": 8, "fraction": 0.5}, 0),  # the cap came later
        ({"free": 40, "integrated": True, "host": 100}, 12),
        ({"free": 10, "integrated": True, "host": 2}, 2),
        ({"free": 10, "host": 2}, 10),
    ],
)
def test_what_is_really_free(machine, usable_gib, monkeypatch):
    host = types.SimpleNamespace(free=1, available=machine.get("host", 0) * GIB)
    kinds = {"reserved": "reserved", "active": "active", "split": "inactive_split"}
    answers = {
        "mem_get_info": (machine.get("free", 12) * GIB, 12 * GIB),
        "get_device_properties": types.SimpleNamespace(is_integrated=machine.get("integrated")),
        "memory_stats": {
            f"{v}_bytes.all.current": machine.get(k, 0) * GIB for k, v in kinds.items()
        },
        "get_per_process_memory_fraction": machine.get("fraction", 1),
    }
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert memory.available_bytes(None, None) == int(0.9 * usable_gib * GIB)
    assert memory.available_bytes(None, MIB) == min(MIB, usable_gib * GIB)


def test_the_flush_covers_infinity_cache():
    assert memory.flush_bytes(find_target("MI300X")) >= 256 * MIB


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_fits_and_keeps_the_problems_character(seed):
    rng = random.Random(seed)
    sizes = [1, 7, 64, 1000, 4096, 16000, 50257, 128256]
    shape = [rng.choice([3, 64])] * (seed % 4 == 0) + [rng.choice(sizes) for _ in "mnk"]
    problem = dense_problem(shape, "bf16", rng.choice(["rc", "rr", "cr"]), bias=seed % 3 == 0)
    least = on_a_radeon(problem).least_bytes()
    assert on_a_radeon(problem).plan(least - 2 * MIB) is None
    for room in (least, 2 * least, 10 * least):
        plan = on_a_radeon(problem).plan(room)
        small = plan.problem
        assert plan.arena_bytes + SLACK_BYTES <= room
        assert all((getattr(small, a).value - getattr(problem, a).value) % 256 == 0 for a in "mnk")
        assert tiles(small) >= min(tiles(problem), 2 * RADEON.cus)
        for name in ("a", "b"):
            old, new = ([s.value for s in getattr(p, name).strides] for p in (problem, small))
            assert [s % 256 for s in new] == [s % 256 for s in old]
            assert sorted(new) == [stride for _, stride in sorted(zip(old, new, strict=True))]
    assert on_a_radeon(problem).plan(2**60).problem == problem


def tiles(problem):
    return problem.batch_count * -(-problem.m.value // 128) * -(-problem.n.value // 128)


def test_a_plan_leaves_room_for_the_librarys_copy_of_a_broadcast_operand():
    dense = dense_problem((16384, 4096, 32768), "fp16", "rr", bias=False)
    problem = dataclasses.replace(dense, a=Operand((Dim(0), Dim(0))))  # as a sum's gradient is
    plan = on_a_radeon(problem).plan(512 * MIB)
    assert plan.arena_bytes + 2 * plan.problem.m.value * plan.problem.k.value <= 512 * MIB


def far_rows():
    a, b = Operand((Dim(2**28 + 3), Dim(1)), aligned=False), Operand((Dim(1), Dim(64)))
    return GemmProblem(dtype="fp16", m=Dim(20), n=Dim(24), k=Dim(64), a=a, b=b)


def test_a_view_of_a_huge_tensor_is_timed_compactly_but_addressed_as_it_is(monkeypatch):
    problem = far_rows()
    plan = on_a_radeon(problem).plan(8 * MIB)
    a = GemmOperands(plan, torch.device(DEVICE)).tensors["a"]
    assert (a.stride(), a.data_ptr() % 16) == ((259, 1), 2)
    assert a.untyped_storage().nbytes() == plan.arena_bytes
    config = problem.ranked(RADEON)[0]
    monkeypatch.setattr("inductor_rocm.compat.settings.marks_small_tensors", lambda: True)
    spec = on_a_radeon(problem).candidate(config, plan.problem).spec
    assert "tl.int64" in spec.source
    assert (spec.aligned, spec.within_2gib) == (["b_ptr", "out_ptr"], ["out_ptr"])


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("shape", [(70, 50, 300), (3, 5, 700, 40), (9, 4, 6, 1)], ids=str)
def test_a_check_in_small_slices_misses_no_element(shape, dtype):
    problem = dense_problem(shape, dtype, "rc", bias=True)
    operands = operands_of(task_of(problem), scratch_bytes=512)
    for libraries in ([None], []):
        assert operands.wrong_answer(operands.library, libraries) is None
    count = operands.tensors["out"].numel()
    for index in (0, count - 1, *random.Random(0).sample(range(count), 5)):

        def spoiled(index=index):
            operands.library()
            operands.tensors["out"].view(-1)[index] += 0.25

        assert "off by" in operands.wrong_answer(spoiled, [None])


@pytest.fixture
def peak_added(launches):
    """Return the most that has been allocated since the last call, over what was held then."""
    torch.addmm(randn(8), randn(8, 8), randn(8, 8)) @ randn(8, 8)  # the library keeps a workspace
    held = 0

    def measure():
        nonlocal held
        peak = torch.cuda.max_memory_allocated() - held
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return peak

    return measure


@needs_gpu
@pytest.mark.parametrize(
    ("mib", "status"), [(16, Status.UNTIMED), (320, Status.REDUCED), (1024, Status.COMPLETE)]
)
def test_tuning_stays_within_the_budget_and_returns_it(mib, status, rig, peak_added):
    peak_added()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    problem = dense_problem((8192, 16384, 2048), "bf16", "rc", bias=True)
    assert rig.tune(problem, memory_budget=mib * MIB).status is status
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (allocated, reserved)
    assert peak_added() <= mib * MIB


@needs_gpu
@pytest.mark.parametrize(("mib", "timed"), [(32, False), (100, True)])
def test_generated_kernels_are_tuned_within_the_budget(mib, timed, peak_added, monkeypatch):
    rounds, time = [], generated._time_on_copies
    monkeypatch.setattr(generated, "_time_on_copies", lambda *a: rounds.append(1) or time(*a))
    options = {
        "memory_budget": mib * MIB,
        "max_autotune_pointwise": True,
        "force_disable_caches": True,
    }
    x = torch.ones(64 * MIB // 4, device="cuda")
    compiled = torch.compile(lambda x: x.add_(1), backend="inductor_rocm", options=options)
    peak_added()
    compiled(x)
    assert peak_added() <= mib * MIB
    assert (len(rounds) > 1) == timed
    assert (x == 2).all()


@needs_gpu
def test_a_generated_kernel_survives_running_out_of_memory(launches, monkeypatch):
    attempts = []

    def fail(*args):
        attempts.append(1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(generated, "_time_on_copies", fail)
    options = {
        "max_autotune_pointwise": True,
        "autotune_local_cache": False,
        "fx_graph_cache": False,
    }
    compiled = torch.compile(torch.sin, backend="inductor_rocm", options=options)
    assert_matches_eager(compiled, torch.sin, randn(2**20))
    assert attempts
    attempts.clear()
    assert_matches_eager(torch.compile(torch.sin, options=options), torch.sin, randn(2**20))
    assert not attempts
    assert not list(Store().entries())


@needs_gpu
def test_generated_kernels_are_tuned_while_a_graph_warms_up(launches, monkeypatch):
    rounds, time = [], generated._time_on_copies
    monkeypatch.setattr(generated, "_time_on_copies", lambda *a: rounds.append(1) or time(*a))
    options = {"mode": "reduce-overhead", "force_disable_caches": True}
    compiled = torch.compile(torch.cos, backend="inductor_rocm", options=options)
    for _ in range(4):
        assert_matches_eager(compiled, torch.cos, randn(2**22))
    assert rounds
    assert len(launches) == 2  # to warm up, and to be captured
    pooled = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) != (0, 0)]
    assert 0 < sum(segment["total_size"] for segment in pooled) <= 40 * MIB  # and not the flush
