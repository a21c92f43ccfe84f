"""Products of int8 and fp8, and of int8 weights that are widened in the kernel."""

import random
import re

import pytest
import torch
from harness import (
    DEVICE,
    ON_GPU,
    assert_accurate,
    assert_matches_eager,
    forced,
    on,
    ours,
    randn,
    strided,
)

import inductor_rocm
from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.stages import triton_release

FP8 = {
    "ocp": (torch.float8_e4m3fn, torch.float8_e5m2),
    "fnuz": (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))]
OTHERS = ("gfx1151", "gfx90a", "gfx908", "gfx1030")


def own_fp8(arch):
    return FP8[CHIPS[arch].fp8_family or "ocp"] if arch else FP8["ocp"]


def runs_natively(arch, a, b):
    if ON_GPU:
        return True
    cannot_mix = triton_release(triton_build.version()) < (3, 8)
    return a.dtype in FP8.get(CHIPS[arch].fp8_family, ()) and not (
        cannot_mix and a.dtype != b.dtype
    )


def int8(*size):
    return torch.randint(-128, 128, size, dtype=torch.int8, device=DEVICE)


def instructions(launch):
    return set(re.findall(r"v_(?:wmma|mfma)\w+", launch.assembly))


def exact_product(a, b):
    return a.cpu().double() @ b.cpu().double()


@on("gfx1100", "gfx1201", "gfx942", "gfx950", sweep=OTHERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_int8_is_exact_at_any_size(arch, seed, launches):
    rng = random.Random(f"int8 {arch} {seed}")
    m, n = (rng.choice([1, 2, 16, 17, 70] if seed else [17, 70]) for _ in "mn")
    k = rng.choice([1, 31, 64, 300, 1500])
    a, b = strided(rng, (m, k), torch.int8), strided(rng, (k, n), torch.int8)
    result = ours(torch._int_mm, arch)(a, b)
    assert result.dtype == torch.int32
    assert torch.equal(result.cpu().double(), exact_product(a, b))
    (gemm,) = launches.gemms
    if arch and CHIPS[arch].matrix_unit and m > 1:
        assert {name[-2:] for name in instructions(gemm)} <= {"i8", "u8"}
        assert gemm.matrix_instructions


@on("gfx1201", sweep=("gfx1100", "gfx942"))
@pytest.mark.parametrize("split_k", [1, 4])
def test_int8_sums_past_what_fp32_holds_and_fuses_its_scales(arch, split_k, launches):
    def layer(a, b, scale):
        sums = torch._int_mm(a, b)
        return sums, (sums * scale).half()

    a, b, scale = int8(20, 2048), int8(24, 2048).T, randn(24, dtype=torch.float32) / 2**12
    a[0], b[:, 0], b[0, 0] = 127, 127, 2  # an odd sum above 2^24
    with forced(split_k=split_k, block_k=64):
        sums, scaled = ours(layer, arch)(a, b, scale)
    assert torch.equal(sums.cpu().double(), exact_product(a, b))
    assert torch.equal(scaled, (sums * scale).half())
    assert len(launches) == (1 if split_k == 1 else 2)


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=torch.bfloat16):
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)


def assert_scaled_right(result, a, b, scale_a, scale_b, bias=None):
    wide = [t.cpu().double() for t in (scale_a, scale_b, torch.zeros(()) if bias is None else bias)]
    exact = exact_product(a, b) * wide[0] * wide[1] + wide[2]
    assert_accurate(result.cpu(), exact.to(result.dtype), exact)


@on("gfx1201", "gfx942", "gfx950", "gfx1100", sweep=("gfx90a", "gfx1151"))
@pytest.mark.parametrize("by_row", [False, True], ids=["tensor", "row"])
@pytest.mark.parametrize("seed", SEEDS)
def test_fp8_with_scales(arch, by_row, seed, launches):
    rng = random.Random(f"fp8 {arch} {seed} {by_row}")
    m = rng.choice([1, 2, 16, 17, 70] if seed else [17, 70])
    n, k = rng.choice([16, 48, 80]), rng.choice([16, 144, 1024])  # PyTorch wants multiples of 16
    e4m3, e5m2 = own_fp8(arch)
    out_dtype = rng.choice([torch.bfloat16, torch.float16])
    a = randn(m + 1, k + 16, dtype=rng.choice([e4m3, e5m2]))[1:, 16:]
    b = randn(n, k, dtype=e4m3).T
    sizes = [(m, 1), (1, n)] if by_row else [(), ()]
    scales = [torch.rand(size, device=DEVICE) + 0.5 for size in sizes]
    bias = randn(n, dtype=out_dtype) if by_row else None
    result = ours(scaled_mm, arch)(a, b, *scales, bias, out_dtype)
    assert_scaled_right(result, a, b, *scales, bias)
    (gemm,) = launches.gemms
    if arch and m > 1:
        wanted = "fp8|bf8|f8f6f4" if runs_natively(arch, a, b) else "f16"
        assert instructions(gemm)
        assert all(re.search(wanted, name) for name in instructions(gemm))


@on("gfx942", "gfx950", "gfx1201", sweep=("gfx1100", "gfx90a"))
@pytest.mark.parametrize("dtype", [*FP8["ocp"], *FP8["fnuz"]], ids=str)
def test_every_fp8_value_keeps_its_meaning_on_every_chip(arch, dtype, launches):
    """The same bits are twice as much in one family as in the other, and NaN lies elsewhere."""
    if ON_GPU and dtype in FP8["fnuz"]:
        pytest.skip("only AMD's compiler knows this family")
    bits = torch.zeros(256, 32, dtype=torch.uint8, device=DEVICE)
    bits[:, 0] = torch.arange(256)
    a, one = bits.view(dtype), torch.ones((), device=DEVICE)
    e4m3 = next(family[0] for family in FP8.values() if dtype in family)
    b = torch.ones(16, 32, device=DEVICE).to(e4m3).T
    result = ours(scaled_mm, arch)(a, b, one, one, None, torch.float32)
    expected = a[:, :1].float().expand(256, 16)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert launches.gemms[0].constants["WIDEN_FP8"] != runs_natively(arch, a, b)


@on("gfx942", "gfx950")  # so deep a step gets gfx950's widest instruction
def test_fp8_may_be_split_and_reached_through_the_functional_form(arch, launches):
    F, is_old = torch.nn.functional, torch.__version__ < (2, 12)

    def layer(a, b, scale_a, scale_b):
        by_row = F.ScalingType.RowWise
        if is_old:  # its Dynamo traces the op, but not the function
            recipe = [1], []
            op = torch.ops.aten._scaled_mm_v2
            return op(a, b, [scale_a], *recipe, [scale_b], *recipe, None, torch.bfloat16)
        return F.scaled_mm(a, b, scale_a, by_row, scale_b, by_row, output_dtype=torch.bfloat16)

    e4m3, _ = own_fp8(arch)
    args = randn(20, 1024, dtype=e4m3), randn(32, 1024, dtype=e4m3).T
    args += torch.rand(20, 1, device=DEVICE), torch.rand(1, 32, device=DEVICE)
    with forced(split_k=2, block_k=128, matrix_instr_nonkdim=0 if ON_GPU else 16):
        assert_scaled_right(ours(layer, arch)(*args), *args)
    assert [gemm.constants["SPLIT_K"] for gemm in launches.gemms] == [2]
    assert arch != "gfx950" or instructions(launches.gemms[0]) == {"v_mfma_f32_16x16x128_f8f6f4"}


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
def test_an_fp8_output_goes_to_the_library_with_the_reason():
    a, one = torch.empty(32, 32, dtype=torch.float8_e4m3fn), torch.ones(())
    report = inductor_rocm.explain(scaled_mm, (a, a.T, one, one, None, a.dtype), arch="gfx950")
    (call,) = report.library_calls
    assert "into e4m3" in call.reason


LINEAR = torch.nn.functional.linear
WIDENINGS = {
    "scale after": lambda x, w, scale, bias: LINEAR(x, w.to(x.dtype)) * scale + bias,
    "scale before": lambda x, w, scale, bias: LINEAR(x, w.to(x.dtype) * scale[:, None], bias),
    "in fp32": lambda x, w, scale, bias: x @ (scale.float() * w.T.float()).to(x.dtype),
    "one scale": lambda x, w, scale, bias: LINEAR(x, w[3:] * scale[0]),
}


def reading_int8(launches):
    return [each for each in launches if each.template == "packed_gemm"]


@on("gfx1100", sweep=("gfx1201", "gfx942"))
@pytest.mark.parametrize("form", WIDENINGS)
def test_int8_weights_are_widened_in_the_kernel(arch, form, launches):
    layer = WIDENINGS[form]
    args = randn(2, 9, 200), int8(40, 200), randn(40) / 64, randn(40)
    assert_matches_eager(ours(layer, arch), layer, *args)
    assert len(launches) == 1
    assert reading_int8(launches)


@on("gfx1201", "gfx942", sweep=("gfx1100", "gfx950", *OTHERS))
@pytest.mark.parametrize("seed", SEEDS)
def test_int8_weights_at_any_size(arch, seed, launches):
    rng = random.Random(f"weights {arch} {seed}")
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
    m, n, k = rng.choice([1, 2, 16, 70]), rng.choice([2, 17, 64]), rng.choice([17, 64, 1100])
    layer = WIDENINGS["scale before"]
    x, w = strided(rng, (m, k), dtype), strided(rng, (n, k), torch.int8)
    args = x, w, randn(n, dtype=dtype) / 64, strided(rng, (n,), dtype)
    assert_matches_eager(ours(layer, arch), layer, *args)
    assert reading_int8(launches) if all(w.stride()) else launches.gemms  # if it is not expanded


@on("gfx950")
def test_atens_own_op_for_int8_weights(arch, launches):
    x, w, scale = randn(5, 128), int8(32, 128), randn(32) / 64
    result = ours(torch._weight_int8pack_mm, arch)(x, w, scale)
    exact = exact_product(x, w.T) * scale.cpu().double()
    assert_accurate(result.cpu(), exact.half(), exact)
    assert reading_int8(launches)


@on("gfx1100")
def test_int8_weights_with_a_scale_for_each_input_or_that_are_overwritten(arch, launches):
    def layers(x, w, by_input, cache):
        before = cache.to(x.dtype)
        cache[torch.arange(2, device=x.device)] = w[:2]
        return LINEAR(x, w.to(x.dtype) * by_input), LINEAR(x / 64, before)

    x, w, by_input, cache = randn(20, 64), int8(24, 64), randn(64) / 64, int8(24, 64)
    result = ours(layers, arch)(x, w, by_input, cache.clone())
    wide = layers(x.double(), w, by_input.double(), cache.clone())
    assert_accurate(result, layers(x, w, by_input, cache.clone()), wide)
    assert reading_int8(launches)


@on("gfx1100")
def test_bf16_scales_of_any_rank_or_for_each_token(arch, launches):
    def quantized(x, weights, scales):
        linear = torch.nn.functional.linear
        return [linear(x, w.to(x.dtype)) * s for w, s in zip(weights, scales, strict=True)]

    x, weights = randn(2, 16, 32, dtype=torch.bfloat16), [int8(24, 32), int8(24, 32)]
    scales = [randn(*size, dtype=torch.bfloat16) for size in [(1, 1, 24), (2, 16, 1)]]
    assert_matches_eager(ours(quantized, arch), quantized, x, weights, scales)
    assert sum(1 + gemm.constants["SIBLINGS"] for gemm in reading_int8(launches)) == 2
