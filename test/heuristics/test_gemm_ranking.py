"""The cost model's choices, as properties. test_gemm_limits.py holds them against the compiler."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nvidia_cards import H200, nvidia

from inductor_rocm import errors
from inductor_rocm.heuristics import rank_gemm
from inductor_rocm.heuristics.chips import CHIPS, MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS
from inductor_rocm.heuristics.gemm.hip import rank_hip_gemm
from inductor_rocm.heuristics.gemm.ranking import best_seconds
from inductor_rocm.heuristics.targets import MIB, PRODUCTS, amd_device_target, find_target

LARGE = {"m": 4096, "n": 4096, "k": 4096}


def partition(processors):
    return amd_device_target(arch="gfx942", name="", processors=processors, memory_bytes=2**30)


TARGETS = [*PRODUCTS, partition(1), nvidia((9, 0), 132, 228 * 1024), nvidia((7, 5), 40, 65536)]
sizes = st.one_of(st.integers(0, 40), st.integers(1, 60000), st.sampled_from([4096, 2**40]))


def tiles(configs):
    return [(config.block_m, config.block_n) for config in configs]


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    target=st.sampled_from(TARGETS),
    shape=st.tuples(st.sampled_from([1, 1, 3, 70000]), sizes, sizes, sizes),
    types=st.sampled_from([*((d, None) for d in ITEM_BYTES), ("bf16", "int8"), ("fp32", "int8")]),
    layout=st.sampled_from(LAYOUTS),
    triton=st.sampled_from(["3.6.0", None]),
)
def test_every_problem_gets_configs_that_its_chip_accepts(target, shape, types, layout, triton):
    problem = dict(zip(("batch", "m", "n", "k", "dtype", "weights"), shape + types, strict=True))
    ranked = rank_gemm(target, **problem, layout=layout, triton=triton)
    chip, outputs = target.chip, math.prod(shape[:3])
    assert len(set(ranked)) == len(ranked)
    assert sum(config.split_k == 1 for config in ranked) >= 8
    assert 0 < best_seconds(target, **problem, layout=layout, triton=triton) < math.inf
    for config in ranked:
        assert config.num_warps * chip.wave_size <= MAX_WORKGROUP_THREADS
        assert config.kpack == 1 or chip.arch in ("gfx90a", "gfx942")
        assert not config.matrix_instr_nonkdim or chip.matrix_unit == "mfma"
        assert chip.backend == "hip" or not config.compiler_options()
        if config.block_m == 1:
            assert problem["m"] <= 1
        else:
            assert config.block_k * ITEM_BYTES[chip.arithmetic(types[0])] >= 32
        if config.split_k > 1:
            assert config.split_k <= min(32, problem["k"] // config.block_k)
            assert 4 * config.split_k * outputs <= 64 * MIB


@pytest.mark.parametrize("arch", CHIPS)
def test_k_is_split_only_where_tiles_leave_the_chip_idle(arch):
    assert rank_gemm(arch, m=32, n=32, k=2**17)[0].split_k >= 4
    assert {config.split_k for config in rank_gemm(arch, **LARGE | {"m": 8192})} == {1}
    assert rank_gemm(arch, m=32, n=32, k=2**17, batch=4096)[0].split_k == 1


@pytest.mark.parametrize("arch", CHIPS)
def test_few_rows_get_short_deep_tiles_and_one_row_both_kinds(arch):
    first = rank_gemm(arch, **LARGE | {"m": 8})[:8]
    assert {config.block_m for config in first} == {16}
    is_latency_bound = find_target(arch).processors > 1  # a lone pair of CUs is never left idle
    assert first[0].block_k >= rank_gemm(arch, **LARGE)[0].block_k + is_latency_bound
    assert [config.block_m for config in rank_gemm(arch, **LARGE | {"m": 1})[:2]] == [1, 16]


@pytest.mark.parametrize("target", [H200, *map(find_target, ("gfx1100", "gfx942"))])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2048, 4096), (2048, 8192)])
def test_one_row_in_hip_tries_narrow_tiles_since_more_of_them_fit(target, n, k):
    ranked = rank_hip_gemm(target, m=1, n=n, k=k, dtype="bf16", batch=1, layout="rc", fixed_m=True)
    first = [config for config in ranked if config.block_m == 1][:3]
    assert {config.block_n for config in first} == {2, 4, 8}


@pytest.mark.parametrize("target", [H200, *map(find_target, CHIPS)], ids=lambda each: each.arch)
@pytest.mark.parametrize("layout", ["rc", "rr"])
def test_every_count_of_few_rows_gets_hips_kernel_in_every_width_of_workgroup(target, layout):
    for m in range(1, 9):
        shape = {"m": m, "n": 512, "k": 512, "batch": 1}
        ranked = rank_hip_gemm(target, **shape, dtype="fp16", layout=layout, fixed_m=True)
        assert {each.num_warps for each in ranked if not each.uses_matrix_unit} == {1, 2, 4, 8}


def test_tiles_run_along_the_axis_that_is_contiguous():
    linear, plain = (rank_gemm("gfx942", m=8, n=14336, k=4096, layout=x)[0] for x in ("rc", "rr"))
    assert plain.block_n > linear.block_n


def test_a_smaller_device_gets_larger_tiles_and_its_own_dies():
    whole, pair, one = (
        rank_gemm(partition(cus), m=1024, n=1024, k=1024)[0] for cus in (304, 76, 38)
    )
    assert (whole.xcds, pair.xcds, one.xcds) == (8, 2, 1)
    assert whole.block_m * whole.block_n < one.block_m * one.block_n
    assert rank_gemm("MI300A", **LARGE)[0].xcds == 6
    assert rank_gemm("gfx950", **LARGE)[0].xcds == 8
    assert rank_gemm("gfx90a", **LARGE)[0].xcds == 1


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"])
def test_large_wmma_products_are_offered_the_tiles_that_libraries_use(arch):
    first = tiles(rank_gemm(arch, **LARGE)[:8])
    assert {(128, 128), (256, 128)} <= set(first)
    assert math.prod(first[0]) >= 128 * 64


def test_a_small_register_file_is_spared_the_tiles_that_fill_a_large_one():
    large, small = ({str(c)[:13] for c in rank_gemm(a, **LARGE)} for a in ("gfx1100", "gfx1102"))
    assert "256x128x64 w8" in large - small


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942", "gfx950"])
def test_times_respect_the_hardware(arch):
    target = find_target(arch)
    arithmetic = 2 * 4096**3 / target.peak_flops("fp16")
    assert arithmetic < best_seconds(target, **LARGE) < 4 * arithmetic
    decode = {"m": 8, "n": 28672, "k": 8192}
    streaming = 2 * 28672 * 8192 / (target.bandwidth_gbs * 1e9)
    assert streaming < best_seconds(target, **decode) < 3 * streaming
    assert best_seconds(target, **decode, weights="int8") < 0.8 * best_seconds(target, **decode)
    assert best_seconds(target, m=8, n=3072, k=1024) < 3 * best_seconds(target, m=8, n=1024, k=1024)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"triton": "latest"}, "such as '3.6.0'"),
        ({"triton": 3.6}, "such as '3.6.0'"),
        ({"weights": "int5"}, "weights must be"),
        ({"weights": "int8", "dtype": "fp8"}, "Leave `weights` out"),
        ({"dtype": ["fp16"]}, "unknown dtype"),
        ({"layout": None}, "unknown layout"),
        ({"k": 10**400}, "k must be"),
    ],
)
def test_bad_arguments(bad, message):
    with pytest.raises(errors.InvalidValue, match=message):
        rank_gemm("gfx1100", **LARGE | bad)
