"""Planted bugs, which the emulator must catch and name."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulator_helpers import FAMILIES, assemble, build, evaluate, pointer, run, wave_size
from emulator_kernels import add, matmul, softmax

from inductor_rocm.emulator import (
    KernelTrap,
    MissingBarrier,
    OutOfBounds,
    UnsupportedInstruction,
    launch,
)

ONE = (1, 1, 1)


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942"])
@pytest.mark.parametrize("buffer_ops", [False, True])
@pytest.mark.parametrize(("short", "verb"), [("y", "load"), ("out", "store")])
def test_access_past_the_end_of_a_buffer(arch, buffer_ops, short, verb):
    tensors = {name: torch.zeros(1000 if name == short else 1024) for name in ("x", "y", "out")}
    threads = 4 * wave_size(arch)
    with pytest.raises(
        OutOfBounds, match=f"offset 4000 of buffer '{short}', which has 4000"
    ) as error:
        run(
            add,
            arch,
            (1024 // threads,),
            *tensors.values(),
            0,
            BLOCK=threads,
            MASKED=False,
            buffer_ops=buffer_ops,
        )
    where = error.value.location
    assert (where.kernel, verb in where.instruction) == ("add", True)
    assert where.workgroup[0] * threads + where.wave * wave_size(arch) + where.lane == 1000
    assert where.instruction in str(error.value)


def test_error_gives_the_line_of_the_assembly():
    x = torch.zeros(100)
    kernel = build(add, "gfx1100", x, x, x, 0, BLOCK=128, MASKED=False)
    with pytest.raises(OutOfBounds) as error:
        kernel((1,), x, x, x, 0)
    where = error.value.location
    assert where.instruction in kernel.assembly.split("\n")[where.line - 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("global_load_b32 v10, v30, s[30:31] offset:-4", "offset -4 of buffer 'data'"),
        ("s_mov_b64 s[4:5], 0\nglobal_load_b32 v10, v30, s[4:5]", "in no buffer"),
        ("global_load_b32 v10, v[20:21], off", "in no buffer"),  # an address never written
        ("s_load_b64 s[4:5], s[30:31], 0x80", "offset 128 of buffer 'data'"),
        ("global_store_b32 v0, v0, s[0:1]", "read-only"),
        ("s_movk_i32 m0, 500\nv_movrels_b32 v10, v1", "past the kernel's last register"),
        ("ds_load_b32 v10, v30 offset:4", "offset 128 of LDS, which has 128"),
        ("v_mov_b32 v1, -4\nds_store_b32 v1, v0", "of LDS"),
        ("scratch_store_b64 off, v[0:1], off offset:12", "offset 12 of scratch, which has 16"),
    ],
)
def test_other_stray_accesses(body, message):
    with pytest.raises(OutOfBounds, match=message):
        evaluate("gfx1100", body, lds=128, scratch=16)


@pytest.mark.parametrize("arch", FAMILIES)
def test_too_little_lds(arch):
    x = torch.zeros(700)
    kernel = build(softmax, arch, x, x, 700, BLOCK=1024)
    with pytest.raises(OutOfBounds, match=r"(?s)of LDS.*`ds_"):
        kernel((1,), x, x, 700, lds_bytes=kernel.lds_bytes - 4)


BARRIER = re.compile(r"^\ts_barrier(_wait -1)?$", re.M)


@pytest.mark.parametrize("arch", FAMILIES)
def test_missing_barriers_in_a_matmul(arch):
    torch.manual_seed(0)
    args = (
        torch.randn(64, 128).half(),
        torch.randn(128, 64).half(),
        torch.empty(64, 64),
        64,
        64,
        128,
    )
    kernel = build(matmul, arch, *args, BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, PRECISION="ieee")
    kernel((1, 1), *args)
    expected = args[2].clone()

    broken = kernel.edited(lambda text: BARRIER.sub("", text))
    with pytest.raises(MissingBarrier, match=r"LDS byte \d+ that wave \d+ (wrote|read)"):
        broken((1, 1), *args)
    # Without the check, waves in lock-step get away with it.
    broken((1, 1), *args, check_barriers=False)
    assert torch.equal(args[2], expected)


# Each of two waves has a word for each lane at v1, and the other wave's are at v2.
EXCHANGE = "v_lshlrev_b32 v1, 2, v0\nv_xor_b32 v2, 0x80, v1\n"


@pytest.mark.parametrize(
    ("first", "second", "hazard"),
    [
        ("ds_store_b32 v1, v0", "ds_load_b32 v3, v2", "read of LDS byte 128 that wave 1 wrote"),
        ("ds_load_b32 v3, v1", "ds_store_b32 v2, v0", "write to LDS byte 128 that wave 1 read"),
        ("ds_store_b32 v1, v0", "ds_store_b32 v2, v0", "write to LDS byte 128 that wave 1 wrote"),
    ],
)
def test_each_kind_of_hazard_needs_a_barrier(first, second, hazard):
    def execute(between):
        program = assemble("gfx1100", f"{EXCHANGE}{first}\n{between}\n{second}", sizes=(), lds=256)
        return launch(program, (3, 1, 1), (64, 1, 1), [], check_barriers=True)

    assert execute("s_barrier").opcodes["s_barrier"] == 6
    with pytest.raises(MissingBarrier, match=hazard):
        execute("s_nop 0")


def test_waves_agree_if_the_lanes_that_win_an_address_do():
    body = "v_and_b32 v1, 31, v0\nv_and_b32 v2, 15, v0\nds_store_b8 v2, v1"
    program = assemble("gfx1100", body, sizes=(), lds=16)
    assert launch(program, ONE, (64, 1, 1), [], check_barriers=True).opcodes["ds_store_b8"] == 2


def test_waves_may_store_the_same_value_without_a_barrier():
    body = "v_and_b32 v1, 31, v0\nds_store_b8 v1, v1\nds_load_u8 v2, v1"
    program = assemble("gfx1100", body, sizes=(), lds=32)
    assert launch(program, ONE, (64, 1, 1), [], check_barriers=True).opcodes["ds_load_u8"] == 2


@pytest.mark.parametrize(
    "body",
    [
        "v_mov_b32 v10, v20",
        "v_mov_b32 v10, s20",
        "v_accvgpr_read_b32 v10, a3",
        "ds_read_b32 v10, v30",
        "scratch_load_dword v10, off, off offset:4",
    ],
)
def test_what_was_never_written_is_nan_in_every_format(body):
    poison = torch.from_numpy(evaluate("gfx942", body, lds=256, scratch=8))
    for dtype in torch.float64, torch.float32, torch.float16, torch.bfloat16:
        assert poison.view(dtype).isnan().all()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("v_frobnicate_b32 v10, v0", "unknown opcode v_frobnicate_b32"),
        ("v_add_f32 v10, v0, v0 sideways:1", "unknown modifier sideways"),
        ("v_and_b32 v10, v0, v0 clamp", "unknown modifier clamp"),
        ("v_mov_b32_dpp v10, v0 row_shuffle:3", "unknown modifier row_shuffle"),
        ("v_mov_b32_sdwa v10, v0 src0_sel:BYTE_7", "unknown modifier src0_sel:BYTE_7"),
        ("ds_load_b32 v10, v0 gds", "unknown modifier gds"),
        ("v_dual_mov_b32 v10, v0 :: v_dual_frob_b32 v11, v0", "unknown pair"),
        ("v_mov_b32 v10, src_pops_exiting_wave_id", "src_pops_exiting_wave_id"),
        ("v_add_f32 v10, v0", "should have 3 operands"),
        ("s_round_mode 0x3", "rounding"),
    ],
)
def test_unknown_instructions_raise_when_reached(text, complaint):
    with pytest.raises(UnsupportedInstruction, match=complaint) as error:
        evaluate("gfx1100", text)
    assert error.value.location.instruction == text

    program = assemble("gfx1100", f"s_branch .Lend\n{text}\n.Lend:", sizes=())
    assert launch(program, ONE, (32, 1, 1), []).wave_instructions == 2
    assert [error.location.instruction for error in program.unsupported()] == [text]


@triton.jit
def lookup(table, indices, out, rows):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    row = tl.load(indices + index)
    tl.device_assert(row < rows, "index out of bounds: row < rows")
    tl.store(out + index, tl.load(table + row))


@pytest.mark.parametrize("arch", FAMILIES)
def test_failed_assertion_gives_its_message(arch):
    torch.manual_seed(0)
    table, indices, out = torch.randn(50), torch.randint(0, 50, (4096,)), torch.empty(4096)
    kernel = build(lookup, arch, table, indices, out, 50, debug=True)
    stats = kernel((16,), table, indices, out, 50)
    assert torch.equal(out, table[indices])
    assert not any("atomic" in name for name in stats.opcodes)  # no hostcall was made

    indices[700:] = 50
    with pytest.raises(KernelTrap, match="index out of bounds: row < rows") as error:
        kernel((16,), table, indices, out, 50)
    assert error.value.location.workgroup == (700 // 256, 0, 0)


def test_scalar_load_may_be_rounded_up_to_a_word_and_no_further():
    program = assemble(
        "gfx1100",
        "s_load_b128 s[4:7], s[0:1], 0\ns_load_b32 s8, s[4:5], 0\n"
        "v_mov_b32 v1, s8\nglobal_store_b16 v0, v1, s[6:7]",
        sizes=(8, 8),
    )
    half, out = np.array([1.5], np.float16), np.zeros(1, np.float16)
    launch(program, ONE, ONE, [pointer("half", half), pointer("out", out)])
    assert out == half
    with pytest.raises(OutOfBounds, match="buffer 'empty'"):
        launch(program, ONE, ONE, [pointer("empty", half[:0]), pointer("out", out)])
