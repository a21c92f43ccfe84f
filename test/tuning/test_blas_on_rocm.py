"""Where ROCm's PyTorch treats its BLAS libraries in a way of its own."""

import dataclasses
from functools import partial

import pytest
import torch
from harness import (
    ON_GPU,
    assert_trains_like_eager,
    randn,
)
from rig import TORCH_DEVICE, PlantedRuntime
from test_blas import BIASED, PROBLEM, routes

from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.tuning.vendor import call

pytestmark = [
    pytest.mark.usefixtures("rocblas_preferred"),
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a GPU build of torch"),
]


@pytest.mark.parametrize(
    ("preferred", "variables", "own", "other"),
    [
        ("rocblas", {}, "rocBLAS", "hipblaslt"),
        ("rocblas", {"DISABLE_ADDMM_CUDA_LT": "0"}, "hipBLASLt", "rocblas"),
        ("hipblaslt", {}, "hipBLASLt", "rocblas"),
        ("hipblaslt", {"DISABLE_ADDMM_HIP_LT": "1"}, "hipBLASLt", "rocblas"),
    ],
)
def test_rocms_addmm_follows_the_switch(preferred, variables, own, other, rig, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    call.prefer(preferred)
    found = routes(BIASED, find_target("gfx1100"))
    call.prefer("rocblas")
    assert (found.names, found.titles[None]) == ((None, other), own)


@pytest.mark.skipif(ON_GPU, reason="emulates an MI200")
@pytest.mark.parametrize(
    ("arch", "preferred", "options", "routed", "templates"),
    [
        ("gfx90a", "rocblas", {}, [], 1),
        ("gfx90a", "hipblaslt", {"blas": "rocblas"}, ["rocblas"] * 2, 1),
        ("gfx90a", "hipblaslt", {}, [], 3),
        ("gfx942", "rocblas", {}, [], 3),
    ],
)
def test_rocblas_keeps_an_mi200s_fp16_gradients(
    arch, preferred, options, routed, templates, rig, launches, calls, monkeypatch
):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 1)})
    monkeypatch.setattr("rig.TARGET", target := find_target(arch))
    rig.runtime = PlantedRuntime(TORCH_DEVICE, target)
    rig.claimed_by_problem = lambda problem, is_library: 9e-5 if is_library else 1e-5
    call.prefer(preferred)
    layer = torch.nn.Linear(64, 48, bias=False).half()
    compiled = rig.compile(layer, arch=arch, **options)
    for _ in range(2):
        calls.clear()
        launches.clear()
        assert_trains_like_eager(compiled, layer, randn(40, 64))
    call.prefer("rocblas")
    assert (calls, len(launches.gemms)) == (routed, templates)


@pytest.mark.parametrize("is_reduced", [False, True])
def test_tunable_op_searches_only_the_models_own_shapes(is_reduced, rig, monkeypatch):
    state, searched = {"tuning": True, "record_untuned": True}, set()
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: True)
    for name in state:
        monkeypatch.setattr(torch.cuda.tunable, f"{name}_is_enabled", partial(state.get, name))
        monkeypatch.setattr(torch.cuda.tunable, f"{name}_enable", partial(state.__setitem__, name))

    def product(a, b, bias, out, *factors, honest=call._matmul):
        searched.update([tuple(out.shape)] * any(state.values()))
        honest(a, b, bias, out, *factors)

    def plan(task, room, whole=GemmTask.plan):
        smaller = task.about(dense_problem((24, 48, 64), "fp16", "rr", bias=False))
        return dataclasses.replace(whole(smaller if is_reduced else task, room), scratch_bytes=1024)

    monkeypatch.setattr(call, "_matmul", product)
    monkeypatch.setattr(GemmTask, "plan", plan)
    assert rig.tune(PROBLEM).best
    assert searched == (set() if is_reduced else {(40, 48)})
    assert all(state.values())
