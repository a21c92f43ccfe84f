"""Triton's `tl.dot` is the independent witness for the lane layout of each matrix instruction."""

import re

import numpy as np
import pytest
import torch
from emulator_helpers import FAMILIES, OLDER, build, evaluate, run
from emulator_kernels import matmul

from inductor_rocm.emulator import WrongLaneLayout

RESULTS = {torch.int8: torch.int32, torch.float64: torch.float64}


def operands(dtype, m, n, k):
    """Small integers, whose products and sums are exact in every format and in any order."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-7, 8, shape, generator=generator) for shape in ((m, k), (k, n)))
    c = torch.full((m, n), -1, dtype=RESULTS.get(dtype, torch.float32))
    return (a.to(dtype), b.to(dtype), c, m, n, k), (a @ b).to(c.dtype)


def check(arch, dtype, shape=(80, 48, 112), tile=(64, 64, 32), **options):
    args, expected = operands(dtype, *shape)
    blocks = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tile, strict=True))
    grid = -(-shape[0] // tile[0]), -(-shape[1] // tile[1])
    stats = run(matmul, arch, grid, *args, **{"PRECISION": "ieee", **blocks, **options})
    assert torch.equal(args[2], expected)
    return stats


def ran(stats, pattern):
    return any(re.search(pattern, opcode) for opcode in stats.opcodes)


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_narrow_types_use_the_matrix_unit(arch, dtype):
    assert check(arch, dtype).matrix_instructions > 0


@pytest.mark.parametrize("arch", FAMILIES + OLDER)
def test_fp32(arch):
    stats = check(arch, torch.float32, tile=(16, 64, 16))
    assert (stats.matrix_instructions > 0) == arch.startswith("gfx9")


@pytest.mark.parametrize("arch", OLDER)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_older_chips(arch, dtype):
    stats = check(arch, dtype, tile=(32, 32, 16))
    assert (stats.matrix_instructions > 0) == (arch == "gfx908")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [16, 32])
def test_both_sizes_of_mfma(arch, dtype, size):
    assert ran(check(arch, dtype, matrix_instr_nonkdim=size), f"mfma_f32_{size}x{size}")


@pytest.mark.parametrize("tile", [(4, 64, 64), (64, 4, 64)])
def test_mfma_in_blocks_of_4x4(tile):
    assert ran(check("gfx942", torch.float16, (70, 72, 128), tile, num_warps=1), "4x4x4")


@pytest.mark.parametrize(
    ("arch", "dtype", "options", "opcode"),
    [
        ("gfx90a", torch.float64, {}, "mfma_f64"),
        ("gfx942", torch.float64, {}, "mfma_f64"),
        ("gfx942", torch.float32, {"PRECISION": "tf32"}, "xf32"),
        ("gfx942", torch.float8_e4m3fnuz, {}, "fp8_fp8"),
        ("gfx942", torch.float8_e5m2fnuz, {}, "bf8_bf8"),
        ("gfx950", torch.float8_e4m3fn, {}, "fp8_fp8"),
        ("gfx950", torch.float8_e5m2, {"tile": (64, 64, 128)}, "f8f6f4"),
        ("gfx950", torch.float16, {}, "ds_read_b64_tr_b16"),
        ("gfx1201", torch.float8_e4m3fn, {}, "fp8_fp8"),
        ("gfx1100", torch.float16, {"buffer_ops": False}, "global_load"),
        ("gfx950", torch.float16, {"buffer_ops": False, "num_stages": 3}, "global_load"),
    ],
    ids=str,
)
def test_special_instructions(arch, dtype, options, opcode):
    assert ran(check(arch, dtype, **options), opcode)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_ragged_sizes(arch):
    assert check(arch, torch.float16, (37, 45, 51), (32, 32, 16)).matrix_instructions > 0


@pytest.mark.sweep
@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(144, 160, 208), (131, 67, 75)], ids=str)
@pytest.mark.parametrize("buffer_ops", [False, True])
@pytest.mark.parametrize(
    ("tile", "warps", "stages"),
    [((16, 16, 16), 1, 1), ((32, 64, 64), 2, 3), ((128, 128, 32), 8, 2), ((16, 128, 32), 4, 2)],
    ids=str,
)
def test_tiles(arch, dtype, shape, buffer_ops, tile, warps, stages):
    stats = check(
        arch, dtype, shape, tile, num_warps=warps, num_stages=stages, buffer_ops=buffer_ops
    )
    assert stats.wave_instructions > 0


def test_gfx11_rejects_operands_that_are_not_repeated():
    args, _ = operands(torch.float16, 64, 64, 32)
    kernel = build(matmul, "gfx1100", *args, BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, PRECISION="ieee")
    # Plant the mistake of code that fills only lanes 0 to 15, as gfx11's A has only 16 rows.
    clear_upper_half = r"s_mov_b32 exec_lo, 0xffff0000\nv_mov_b32 v\1, 0\ns_mov_b32 exec_lo, -1\n"
    wmma = r"v_wmma\w+ v\[\d+:\d+\], v\[(\d+):"
    broken = kernel.edited(lambda text: re.sub(wmma, clear_upper_half + r"\g<0>", text))
    with pytest.raises(WrongLaneLayout, match=r"(?s)both halves.*v_wmma") as error:
        broken((1, 1), *args)
    assert error.value.location.lane >= 16


def test_gfx11_places_rows_in_alternate_halves_of_the_wave():
    # With A[i, 0] = i, B[0, j] = j + 1 and all else zero, D[i, j] = i * (j + 1).
    lane = np.arange(32)
    a, b = ((lane % 16 + n).astype(np.float16).view(np.uint16) for n in (0, 1))
    body = "\n".join(f"v_mov_b32 v{n}, 0" for n in range(40, 56))
    body += "\nv_mov_b32 v40, v1\nv_mov_b32 v48, v2"
    body += "\nv_wmma_f32_16x16x16_f16 v[10:17], v[40:47], v[48:55], 0"
    d = evaluate("gfx1100", body, a, b, results=8).view(np.float32)
    row = 2 * np.arange(8)[:, None] + lane // 16
    np.testing.assert_array_equal(d, row * (lane % 16 + 1))
