"""Parsing, arguments, launch geometry, and the emulator's promises to its callers."""

import mmap
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulator_helpers import FAMILIES, OLDER, assemble, build, pointer
from emulator_kernels import add

from inductor_rocm.emulator import (
    Buffer,
    InvalidLaunch,
    InvalidProgram,
    OutOfBounds,
    Pointer,
    Program,
    launch,
    supports,
)
from inductor_rocm.errors import SlowLaunchWarning

ONE = (1, 1, 1)


def test_imports_neither_torch_nor_triton():
    code = "import sys, inductor_rocm.emulator; print({'torch', 'triton'} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"


def test_supports():
    assert all(map(supports, [*FAMILIES, *OLDER, "gfx942:sramecc+:xnack-"]))
    assert not any(map(supports, ["gfx803", "sm_90", ""]))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (".version 8.0", "not AMD GPU assembly"),
        ('.amdgcn_target "amdgcn-amd-amdhsa--gfx803"', "cannot emulate gfx803"),
        ('.amdgcn_target "amdgcn-amd-amdhsa--gfx942"', "one of the kernels"),
    ],
)
def test_text_that_is_not_a_kernel(text, complaint):
    with pytest.raises(InvalidProgram, match=complaint):
        Program.parse(text)


COPY_ARGUMENT = """
    s_load_b128 s[4:7], s[0:1], 0
    v_dual_mov_b32 v1, s6 :: v_dual_mov_b32 v2, s7
    global_store_b64 v0, v[1:2], s[4:5]
"""


@pytest.mark.parametrize(
    ("value", "size", "expected"),
    [
        (-2, 4, np.int32(-2)),
        (2**32 - 1, 4, np.uint32(2**32 - 1)),
        (-(2**40), 8, np.int64(-(2**40))),
        (np.float32(1.5), 4, np.float32(1.5)),
        (b"\x01\x02", 2, np.uint16(0x201)),
        (None, 8, np.uint64(0)),
    ],
)
def test_arguments_are_packed(value, size, expected):
    out = np.zeros(8, np.uint8)
    launch(
        assemble("gfx1100", COPY_ARGUMENT, sizes=(8, size)), ONE, ONE, [pointer("out", out), value]
    )
    assert out[:size].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"args": []}, "takes 1 arguments, but got 0"),
        ({"args": [2**32]}, "does not fit"),
        ({"args": [1.5]}, "does not fit"),
        ({"args": [np.float64(1)]}, "takes 4 bytes"),
        ({"block": (2048, 1, 1)}, "at most 1024 threads"),
        ({"grid": (-1, 1, 1)}, "cannot launch"),
        ({"lds_bytes": 65537}, "gfx1100 has 65536"),
    ],
)
def test_launches_that_do_not_fit_the_kernel(changes, complaint):
    with pytest.raises(InvalidLaunch, match=complaint):
        launch(
            assemble("gfx1100", "", sizes=(4,)),
            **{"grid": ONE, "block": ONE, "args": [0], **changes},
        )


def test_buffers_must_be_flat_bytes():
    with pytest.raises(InvalidLaunch, match="uint8"):
        Buffer("x", np.zeros(4, np.float32))


def test_an_empty_grid_runs_nothing():
    assert (
        launch(assemble("gfx942", "s_trap 2", sizes=()), (0, 1, 1), ONE, []).wave_instructions == 0
    )


def test_pointers_share_a_buffer_over_many_batches():
    n = 100_000
    data = np.arange(3 * n, dtype=np.float32)
    expected = data[:n] + data[n : 2 * n]
    kernel = build(add, "gfx1100", *torch.zeros(3, 1), n, BLOCK=128, MASKED=True)
    buffer = Buffer("all", data.view(np.uint8))
    args = [*(Pointer(buffer, 4 * n * part) for part in range(3)), n, None, None]
    launch(kernel.program, (triton.cdiv(n, 128), 1, 1), (kernel.threads, 1, 1), args)
    np.testing.assert_array_equal(data[2 * n :], expected)


def test_thread_ids_of_a_3d_block_that_ends_in_a_partial_wave():
    body = """
        s_load_dwordx2 s[4:5], s[0:1], 0
        s_load_dword s6, s[0:1], 8
        v_and_b32 v1, 0x3ff, v0
        v_bfe_u32 v2, v0, 10, 10
        v_bfe_u32 v3, v0, 20, 10
        v_mad_u32_u24 v2, v3, 5, v2
        v_mad_u32_u24 v1, v2, 7, v1
        v_add_u32 v3, s6, v1
        global_store_byte v1, v3, s[4:5]
    """
    program = assemble(
        "gfx942",
        body,
        directives=".amdhsa_system_vgpr_workitem_id 2",
        hidden=("hidden_group_size_y",),
    )
    out = np.zeros(7 * 5 * 3, np.uint8)
    launch(program, ONE, (7, 5, 3), [pointer("out", out)])
    np.testing.assert_array_equal(out, np.arange(out.size) + 5)


def test_flat_addresses_reach_lds():
    body = """
        s_load_dwordx2 s[4:5], s[0:1], 0
        s_mov_b64 s[6:7], src_shared_base
        v_mov_b32 v1, s7
        flat_store_byte v[0:1], v0
        v_xor_b32 v2, 63, v0
        ds_read_u8 v2, v2
        v_lshl_add_u64 v[4:5], s[4:5], 0, 0
        v_add_co_u32 v4, vcc, v4, v0
        flat_store_byte v[4:5], v2
    """
    out = np.zeros(64, np.uint8)
    launch(assemble("gfx942", body, lds=64), ONE, (64, 1, 1), [pointer("out", out)])
    np.testing.assert_array_equal(out, np.arange(64)[::-1])


@triton.jit
def mark(out, stride, WIDE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(out + index * stride, tl.program_id(0) + 1)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942"])
def test_offsets_past_32_bits_in_a_sparse_buffer(arch):
    stride = 2**30 + 16
    out = torch.frombuffer(mmap.mmap(-1, 5 * stride), dtype=torch.uint8)
    build(mark, arch, out, stride, WIDE=True, buffer_ops=False)((5,), out, stride)
    assert out[::stride].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(OutOfBounds, match=f"offset {2 * stride - 2**32} of buffer 'out'"):
        build(mark, arch, out, stride, WIDE=False, buffer_ops=False)((5,), out, stride)


def test_a_dropped_carry_shows_in_a_small_buffer():
    body = """
        s_load_b64 s[4:5], s[0:1], 0
        s_add_u32 s4, s4, 1024
        global_store_b8 v0, v0, s[4:5]
    """
    with pytest.raises(OutOfBounds, match=f"offset {1024 - 2**32} "):
        launch(assemble("gfx1100", body), ONE, ONE, [pointer("out", np.zeros(2048, np.uint8))])


@pytest.mark.parametrize(
    ("body", "grid"), [("v_mov_b32 v1, 0", (2**31 - 1, 64, 1)), (".Lspin:\ns_branch .Lspin", ONE)]
)
def test_slow_launches_warn_long_before_they_end(body, grid):
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowLaunchWarning)
        launch(assemble("gfx1100", "", sizes=()), (1000, 1, 1), (32, 1, 1), [], slow_seconds=2)
        with pytest.raises(SlowLaunchWarning, match="kernel snippet"):
            launch(assemble("gfx1100", body, sizes=()), grid, (32, 1, 1), [], slow_seconds=2)
