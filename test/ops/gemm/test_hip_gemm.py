"""The HIP GEMMs, through torch.compile. On NVIDIA only the kernel for few rows exists."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    ON_GPU,
    assert_accurate,
    assert_matches_eager,
    needs_matrix_cores,
    on,
    randn,
    strided,
)
from hip_helpers import in_hip
from packed_helpers import packed_launches
from test_gemm import four_ops
from test_large_tensors import spread

from inductor_rocm import templates
from inductor_rocm.errors import HipFallbackWarning

pytestmark = pytest.mark.usefixtures("strict_hip")

MATRIX_CHIPS = ("gfx1100", "gfx1201", "gfx942")
OTHER_CHIPS = ("gfx1151", "gfx908", "gfx90a", "gfx950")
DTYPES = [torch.float16, torch.bfloat16]
needs_amd = pytest.mark.skipif(ON_GPU and not torch.version.hip, reason="needs AMD's matrix unit")


def gemms(launched):
    assert not launched.triton
    return [kernel for kernel in launched.hip if kernel.source.template == "gemm"]


def seeds(count, wider):
    return [*range(count), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(count, wider))]


@needs_amd
@needs_matrix_cores
@on(*MATRIX_CHIPS, sweep=OTHER_CHIPS)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_any_sizes_and_strides(arch, seed, launched):
    rng = random.Random(f"hip {arch} {seed}")
    dtype = rng.choice(DTYPES)
    m, n = rng.choice([9, 16, 17, 64, 130]), rng.choice([1, 2, 8, 33, 64, 100])
    k, batch = rng.choice([17, 32, 104, 256, 300]), rng.choice([1, 2, 5])
    sizes = [(m, k), (k, n), rng.choice([(n,), (m, 1), (m, n)]), (batch, m, k), (batch, k, n)]
    assert_matches_eager(in_hip(four_ops, arch), four_ops, *(strided(rng, s, dtype) for s in sizes))
    assert len(gemms(launched)) == 4
    assert ON_GPU or all(
        "v_wmma" in k.binary.assembly or "v_mfma" in k.binary.assembly for k in gemms(launched)
    )


@on("gfx1030", "gfx942", sweep=("gfx1100", "gfx1201", "gfx90a"))
@pytest.mark.parametrize("seed", seeds(2, 8))
def test_few_rows_at_any_size(arch, seed, launched):
    rng = random.Random(f"few {arch} {seed}")
    dtype = rng.choice(DTYPES)
    m, n, k = rng.randint(1, 8), rng.choice([2, 7, 40, 136]), rng.choice([17, 256, 1000, 4200])
    sizes = [(m, k), (k, n), (n,), (3, m, k), (3, k, n)]
    operands = [strided(rng, s, dtype) if seed % 2 else randn(*s, dtype=dtype) for s in sizes]
    assert_matches_eager(in_hip(four_ops, arch), four_ops, *operands)
    assert [kernel.source.config["block_m"] <= 8 for kernel in gemms(launched)] == [True] * 4


@on("gfx1100", "gfx942")
@pytest.mark.parametrize("rows", [4, pytest.param(40, marks=[needs_amd, needs_matrix_cores])])
def test_bias_activation_and_residual_are_fused(arch, rows, launched):
    def layer(x, w, bias, residual):
        return F.gelu(F.linear(x, w, bias)) + residual

    args = randn(2, rows // 2, 72), randn(48, 72), randn(48), randn(2, rows // 2, 48)
    assert_matches_eager(in_hip(layer, arch), layer, *args)
    assert launched.hip == gemms(launched)
    assert len(launched.hip) == 1


@needs_amd
@needs_matrix_cores
@on("gfx1201")
def test_one_kernel_serves_every_size(arch, launched):
    compiled = in_hip(torch.baddbmm, arch, dynamic=True)
    for index, (batch, m, n, k) in enumerate([(2, 20, 24, 40), (3, 70, 9, 130), (5, 2, 100, 18)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            args = randn(n), randn(batch, m, k), randn(batch, n, k).mT
            assert_matches_eager(compiled, torch.baddbmm, *args)
    assert len(set(gemms(launched))) == 1


@needs_amd
@needs_matrix_cores
@on("gfx942")
def test_sizes_that_depend_on_data_may_be_zero(arch, launched):
    def selected(x, w, keep):
        rows = x[keep]
        return rows @ w, rows.T @ rows

    x, w = randn(20, 32), randn(32, 24)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = in_hip(selected, arch)
        for count in (7, 0):
            assert_matches_eager(
                compiled, selected, x, w, torch.arange(20, device=x.device) < count
            )
    assert len(gemms(launched)) == 4


@on("gfx1100")
def test_nans_stay_in_their_row_and_column(arch, launched):
    for rows in (3,) if ON_GPU else (3, 19):
        a, b = randn(rows, 40), randn(40, 21)
        a[-1, 39], b[0, -1] = torch.nan, torch.inf
        finite = in_hip(torch.mm, arch)(a, b).isfinite()
        assert finite[:-1, :-1].all()
        assert not finite[-1].any()
        assert not finite[:, -1].any()
    assert gemms(launched)


@on("gfx942")
def test_a_batch_past_one_grid_axis(arch, launched, monkeypatch):
    monkeypatch.delenv("INDUCTOR_ROCM_CHECK_BARRIERS")
    assert_matches_eager(in_hip(torch.bmm, arch), torch.bmm, randn(65537, 2, 2), randn(65537, 2, 2))
    assert len(gemms(launched)) == 1


@on("gfx942", sweep=("gfx1100",))
@pytest.mark.parametrize("reach", [2**31 - 2**12, 2**32 + 2**12], ids=["2^31-", "2^32+"])
@pytest.mark.parametrize("rows", [6, pytest.param(18, marks=[needs_amd, needs_matrix_cores])])
def test_far_offsets(arch, reach, rows, launched):
    def products(by_m, by_k, b, by_n):
        return by_m @ b, by_k @ by_n

    a, b = randn(rows, 300), randn(300, 24)
    result = in_hip(products, arch)(
        spread(a, 0, reach), spread(a, 1, reach), b, spread(b, 1, reach)
    )
    assert_accurate(result, [a @ b] * 2, [a.double() @ b.double()] * 2)
    assert len(gemms(launched)) == 2


@on("gfx1100")
@pytest.mark.parametrize(("before", "width"), [(3, 1), (16, 8)])
def test_an_operand_inside_a_concatenation_may_be_misaligned(arch, before, width, launched):
    def features(parts, weight, bias):
        pooled = [part.amax(-1) for part in parts]
        return torch.cat(pooled, 1), F.linear(pooled[1], weight, bias)

    parts = [randn(4, n, 16) for n in (before, 32, 32 - before)]
    assert_matches_eager(in_hip(features, arch), features, parts, randn(24, 32), randn(24))
    (gemm,) = gemms(launched)
    assert "a_m = 64;" in gemm.source.text  # it is read where it lies
    assert f"true, {width}> left" in gemm.source.text


@on("gfx1100")
def test_other_dtypes_keep_the_triton_template(arch, launched):
    a, b = randn(4, 40, dtype=torch.float32), randn(40, 24, dtype=torch.float32)
    assert_matches_eager(in_hip(torch.mm, arch), torch.mm, a, b)
    assert (len(launched.hip), len(launched.triton.gemms)) == (0, 1)


@on("gfx1100")
def test_a_failed_build_falls_back_to_the_triton_template(arch, launched, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(templates, "with_headers", lambda text: "#error a planted fault")
    with pytest.warns(HipFallbackWarning, match="a planted fault"):
        assert_matches_eager(in_hip(torch.mm, arch), torch.mm, randn(4, 40), randn(40, 24))
    assert (len(launched.hip), len(launched.triton.gemms)) == (0, 1)


@on("gfx1100", "gfx942", sweep=("gfx1201", *OTHER_CHIPS))
@pytest.mark.parametrize("rows", [1, 5, pytest.param(40, marks=[needs_amd, needs_matrix_cores])])
@pytest.mark.parametrize(("k", "by_columns"), [(256, False), (77, False), (64, True)])
def test_int8_weights(arch, rows, k, by_columns, launched):
    def layer(x, weight, scales):
        return (F.linear(x, weight.to(x.dtype) * scales[:, None])).relu()

    weight = torch.randint(-128, 128, (48, k), dtype=torch.int8, device=randn(1).device)
    weight = weight.T.contiguous().T if by_columns else weight
    assert_matches_eager(in_hip(layer, arch), layer, randn(rows, k), weight, randn(48) / 64)
    (gemm,) = packed_launches(launched)
    assert len(launched.hip) + len(launched.triton) == 1
    assert gemm["language"] == ("triton" if k % 8 else "hip")
