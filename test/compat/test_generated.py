"""Inductor's pointwise and reduction kernels, as they are fitted to an AMD chip."""

import math

import pytest
import torch
import triton
from harness import DEVICE, ours
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime import triton_heuristics
from torch._inductor.utils import run_and_get_code

import inductor_rocm
from inductor_rocm.compat import generated_kernels
from inductor_rocm.compat.virtual import BuiltKernel
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.generated import Blocking, Limits


def meta(*size, dtype=torch.float64):
    return torch.empty(size, dtype=dtype, device="meta")


def sums(*inputs):
    total = sum(inputs)
    return [(each * total).sum(-1) for each in inputs]


def centred(*inputs):
    peak = sum(inputs).amax(-1, keepdim=True)
    return sum((each - peak) * each for each in inputs)


def squares(*inputs):
    total = sum(inputs)
    return sum(each * total * each for each in inputs)


def only_kernel(function, inputs, arch, **options):
    (kernel,) = inductor_rocm.explain(function, inputs, arch=arch, **options).kernels
    return kernel


def wider(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("function", "shape", "count", "arch"),
    [
        (sums, (512, 4096), 24, "gfx1100"),
        wider(sums, (512, 4096), 24, "gfx90a"),
        wider(centred, (8192, 1024), 24, "gfx1201"),
        wider(squares, (2**22,), 72, "gfx1100"),
    ],
)
def test_where_all_of_inductors_configs_spill_ours_does_not(
    function, shape, count, arch, monkeypatch
):
    inputs = [meta(*shape) for _ in range(count)]
    assert only_kernel(function, inputs, arch).spills == 0
    monkeypatch.setattr(generated_kernels, "_MAX_DERIVED", 0)
    assert only_kernel(function, inputs, arch).spills > 0


def test_a_kernel_that_overflows_lds_gets_a_smaller_block(monkeypatch):
    def planted(built):
        return 256 * built.result.config.kwargs["R0_BLOCK"]

    monkeypatch.setattr(BuiltKernel, "lds_bytes", property(planted))
    kernel = only_kernel(lambda x: x.sum(-1), [meta(4096, 4096)], "gfx942")
    assert kernel.config["r0_block"] == 256


def test_a_derived_config_computes_the_same(launches, monkeypatch):
    derived, relieved = [], Limits.relieved
    monkeypatch.setattr(Limits, "relieved", lambda *args: derived.append(1) or relieved(*args))
    inputs = [torch.randn(2, 4000, dtype=torch.float64) for _ in range(24)]
    compiled = ours(sums, "gfx1100", split_reductions=False, force_disable_caches=True)
    torch.testing.assert_close(compiled(*inputs), sums(*inputs), rtol=1e-12, atol=1e-10)
    assert derived
    assert len(launches) == 1


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942"])
def test_a_workgroup_has_as_many_threads_whatever_the_wave_size(arch):
    kernel = only_kernel(lambda x: x.sum(-1), [meta(512, 1024, dtype=torch.half)], arch)
    assert kernel.config["num_warps"] * CHIPS[arch].wave_size == 256
    assert f".wavefront_size: {CHIPS[arch].wave_size}" in kernel.assembly


def test_stocks_configs_are_as_they_were(launches, monkeypatch):
    x = torch.randn(64)
    _, (code,) = run_and_get_code(ours(torch.sin, "gfx1100"), x)
    assert generated_kernels.__name__ in code
    assert generated_kernels.__name__ not in TritonKernel.gen_common_triton_imports()
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    assert triton_heuristics._num_warps(64) == generated_kernels._stock_num_warps(64)


@pytest.mark.parametrize(("users_tag", "is_found"), [("", True), ("afresh", False)])
def test_a_compile_finds_the_best_config_that_a_workers_kernel_saved(users_tag, is_found, tmp_path):
    """Or every warm start would time the kernel again."""
    offered = [triton.Config({"XBLOCK": size}) for size in (256, 1024)]
    found = []

    def look_up():
        return triton_heuristics.check_autotune_cache(offered, str(tmp_path / "kernel.py"), {})

    look_up()[1].save(offered[1], 0)
    options = {"post_grad_custom_pre_pass": lambda graph: found.append(look_up()[0])}
    torch.compiler.reset()
    with torch.compiler.config.patch(cache_key_tag=users_tag):
        ours(torch.cos, "gfx1100", **options)(torch.randn(64, device=DEVICE))
    assert found == [offered[1:] if is_found else offered]


def powers(most):
    return st.integers(0, most).map(lambda power: 2**power)


blockings = st.builds(
    Blocking,
    blocks=st.fixed_dictionaries({"XBLOCK": powers(12)}, optional={"R0_BLOCK": powers(12)}),
    num_warps=powers(5),
    waves_per_eu=st.integers(0, 2),
    loop_stages=st.integers(1, 3),
)
limits = st.builds(
    Limits,
    wave_size=st.sampled_from((32, 64)),
    rows=powers(36),
    whole=powers(14),
    floors=st.fixed_dictionaries({}, optional={"XBLOCK": powers(3)}),
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(blockings, limits, st.sampled_from((1, 300, 5000, math.inf)))
def test_every_config_on_the_way_down_can_be_launched(blocking, limits, spills):
    start = limits.launchable(blocking)
    assert (start == blocking) == limits.allow(blocking)
    blocking, seen = start, []
    while blocking:
        threads, xblock = blocking.num_warps * limits.wave_size, blocking.blocks["XBLOCK"]
        assert threads <= 1024
        assert -(-limits.rows // xblock) * threads < 2**32
        assert min(limits.floors.get("XBLOCK", 1), start.blocks["XBLOCK"]) <= xblock <= 4096
        assert blocking not in seen
        seen.append(blocking)
        blocking = limits.relieved(blocking, spills)
