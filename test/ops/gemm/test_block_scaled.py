"""`_scaled_mm` with a scale for each 128 of K."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ON_GPU, assert_accurate, forced, on, ours, randn

import inductor_rocm
from inductor_rocm.heuristics.chips import CHIPS

BLOCK = 128


def operands(arch, m, n, k, spans):
    """The scales are rows by blocks of K, for both operands."""
    is_fnuz = arch and CHIPS[arch].fp8_family == "fnuz"
    dtype = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn
    sizes = ((-(-rows // span), -(-k // BLOCK)) for rows, span in zip((m, n), spans, strict=True))
    scales = [2 ** (4 * torch.rand(size, device=DEVICE) - 4) for size in sizes]
    return randn(m, k, dtype=dtype), randn(n, k, dtype=dtype), *scales


def assert_right(result, a, b, scale_a, scale_b, spans):
    def scaled(x, scale, span):
        scale = scale.repeat_interleave(span, 0).repeat_interleave(BLOCK, 1)
        return x.cpu().double() * scale[: x.shape[0], : x.shape[1]].cpu()

    exact = scaled(a, scale_a, spans[0]) @ scaled(b, scale_b, spans[1]).T
    assert_accurate(result.cpu(), exact.to(result.dtype), exact)


def by_columns(scale):
    return scale.T.contiguous().T


def first_op(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.bfloat16)


@on("gfx1100", "gfx942", sweep=("gfx1030", "gfx1201", "gfx950"))
@pytest.mark.parametrize(
    ("m", "n", "k", "spans", "split_k"),
    [(20, 272, 512, (1, 128), 1), (4, 48, 1024, (1, 1), 2), (132, 48, 512, (128, 1), 1)],
)
def test_scales_for_blocks_of_a_row_and_for_square_blocks(arch, m, n, k, spans, split_k, launches):
    a, b, *scales = operands(arch, m, n, k, spans)
    scales = [by_columns(x) if span == 1 else x for x, span in zip(scales, spans, strict=True)]
    with forced(split_k=split_k, block_k=64):
        result = ours(first_op, arch, blas="none")(a, b, *scales)
    assert_right(result, a, b, *scales, spans)
    (gemm,) = launches.gemms
    assert [gemm.constants[name] for name in ("SPAN_A", "SPAN_B", "SPLIT_K")] == [*spans, split_k]


@on("gfx1201")
def test_the_functional_form_pads_the_scales_of_square_blocks(arch, launches):
    def layer(a, b, scale_a, scale_b):
        by_row, square = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        if torch.__version__ >= (2, 12):
            return F.scaled_mm(a, b.T, scale_a, by_row, scale_b.T, square)
        scales = [scale_a], [4], [], [scale_b.T], [5], []  # its Dynamo traces only the op
        return torch.ops.aten._scaled_mm_v2(a, b.T, *scales, None, torch.bfloat16)

    a, b, scale_a, scale_b = operands(arch, 20, 256, 384, (1, 128))
    padded = F.pad(scale_b, (0, 1), value=torch.nan)
    result = ours(layer, arch, blas="none")(a, b, by_columns(scale_a), padded)
    assert_right(result, a, b, scale_a, scale_b, (1, 128))
    assert [gemm.constants["SPAN_B"] for gemm in launches.gemms] == [128]


@on("gfx950")
def test_one_compile_serves_any_number_of_rows(arch, launches):
    layer = ours(first_op, arch, blas="none")
    for m in (8, 36):
        a, b, scale_a, scale_b = operands(arch, m, 128, 512, (1, 128))
        scale_a = by_columns(scale_a)
        for each in (a, scale_a):
            torch._dynamo.mark_dynamic(each, 0)
        assert_right(layer(a, b, scale_a, scale_b), a, b, scale_a, scale_b, (1, 128))
    assert len({gemm.name for gemm in launches.gemms}) == 1


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
def test_scales_for_blocks_of_32_go_to_the_library_with_the_reason():
    a = torch.empty(128, 128, dtype=torch.float8_e4m3fn)
    scale = torch.empty(128 * 4, dtype=torch.float8_e8m0fnu)
    layer = lambda a, scale: torch._scaled_mm(a, a.T, scale, scale, out_dtype=torch.bfloat16)  # noqa: E731
    (call,) = inductor_rocm.explain(layer, (a, scale), arch="gfx950").library_calls
    assert "blocks of 128" in call.reason
