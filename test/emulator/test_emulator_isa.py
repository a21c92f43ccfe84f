"""The corners of single instructions, which compiled kernels rely on but seldom reach."""

import math
from fractions import Fraction

import numpy as np
import pytest
from emulator_helpers import evaluate

LANE = np.arange(64)
ALL = 0xFFFFFFFF


def f32(value):
    return np.array(value, np.float32)


def f16(low, high=0.0):
    return int(np.array([low, high], np.float16).view(np.uint32)[0])


def bits(value):
    return int(f32(value).view(np.uint32))


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        # Integers
        ("v_lshlrev_b32 v10, v1, v2", (33, 3), 3 << 1),
        ("v_bfe_i32 v10, v1, 4, 4", (0xE0,), -2),
        ("v_bfe_u32 v10, v1, 4, 32", (ALL,), 0),
        ("v_mul_i32_i24 v10, v1, v2", (0x12FFFFFF, 5), -5),
        ("v_mul_hi_i32 v10, v1, v2", (-(2**31), 6), -3),
        ("v_sub_nc_u32 v10, v1, v2 clamp", (3, 5), 0),
        ("v_add_nc_i32 v10, v1, v1 clamp", (2**30,), 2**31 - 1),
        ("v_clz_i32_u32 v10, v1", (0,), -1),
        ("v_cls_i32 v10, v1", (-256,), 24),
        ("v_ctz_i32_b32 v10, v1", (48,), 4),
        ("v_alignbit_b32 v10, v1, v2, 8", (0x11223344, 0x55667788), 0x44556677),
        ("v_perm_b32 v10, v1, v2, 0x0d080c05", (0x11223344, 0x55668899), 0xFFFF0033),
        ("v_med3_i32 v10, v1, -3, 7", (-100,), -3),
        ("v_dot4_i32_iu8 v10, v1, v2, 1 neg_lo:[1,0,0]", (0xFF02, 0xFF03), 1 + 6 - 255),
        ("v_add_co_u32 v3, s4, v1, 1\nv_add_co_ci_u32 v10, null, 0, 7, s4", (ALL,), 8),
        ("v_swap_b32 v1, v2\nv_sub_nc_u32 v10, v1, v2", (1, 9), 8),
        ("v_mov_b32 v10, 0\nv_sat_pk_u8_i16 v10, v1", (0x0123FFFF,), 0xFF00),
        ("s_mov_b32 m0, 2\nv_movrels_b32 v10, v1", (5, 6, 7), 7),
        ("s_mov_b32 m0, 9\nv_movreld_b32 v1, v2", (5, 6), 6),
        # Floats
        ("v_fma_f32 v10, v1, v1, -1.0", (f32(1 + 2**-12),), bits(2**-11 + 2**-24)),
        ("v_add_f32 v10, -|v1|, 1.0 mul:2", (f32(-4),), bits(-6)),
        ("v_add_f32 v10, v1, 0 clamp", (f32(np.nan),), bits(0)),
        ("v_max_f32 v10, v1, 2.0", (f32(np.nan),), bits(2)),
        ("v_exp_f32 v10, v1", (f32(-130),), bits(0)),
        ("v_cvt_i32_f32 v10, v1", (f32(1e20),), 2**31 - 1),
        ("v_cvt_u32_f32 v10, v1", (f32(-3),), 0),
        ("v_cvt_i32_f32 v10, v1", (f32(np.nan),), 0),
        ("v_cvt_pk_rtz_f16_f32 v10, v1, v2", (f32(2051), f32(-1e9)), f16(2050, -65504)),
        ("v_cmp_class_f32 s4, v1, 0x10\nv_cndmask_b32 v10, 0, 1, s4", (f32(-1e-40),), 1),
        ("v_cndmask_b32 v10, -v1, v1, 0", (f32(3),), bits(-3)),
        ("v_add_f64 v[4:5], 0x40080000, 0.5\nv_cvt_f32_f64 v10, v[4:5]", (), bits(3.5)),
        # Halves of registers
        ("v_mov_b32 v10, v1\nv_add_f16 v10.h, v1.l, v1.h", (f16(1, 2),), f16(1, 3)),
        ("v_mov_b32 v10, v1\nv_fma_f16 v10, v1, v1, 1.0 op_sel:[1,0,0,1]", (f16(3, 2),), f16(3, 7)),
        ("v_pk_add_f16 v10, v1, v1 op_sel:[1,0] neg_hi:[0,1]", (f16(1, 4),), f16(5, 0)),
        ("v_pk_mul_f16 v10, v1, 2.0 op_sel_hi:[1,0]", (f16(1, 4),), f16(2, 8)),
        (
            "v_fma_mix_f32 v10, v1, v2, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
            (f16(1, 4), f32(3)),
            bits(13),
        ),
        # Both halves of a dual instruction see the old registers
        ("v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1\nv_sub_nc_u32 v10, v1, v2", (1, 9), 8),
    ],
)
def test_vector_instruction(body, inputs, expected):
    assert set(evaluate("gfx1100", body, *inputs).tolist()) == {expected % 2**32}


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        (
            "v_add_u32_sdwa v10, sext(v1), v1 dst_sel:DWORD src0_sel:BYTE_1 src1_sel:WORD_1",
            (0x0005FE00,),
            3,
        ),
        ("v_mov_b32_sdwa v10, v1 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", (0x80,), 0xFFFF8000),
        (
            "v_mov_b32 v10, -1\nv_mov_b32_sdwa v10, v1 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE",
            (1,),
            0xFF01FFFF,
        ),
        ("v_mov_b32 v10, -1\nv_add_f16 v10, v1, v1", (f16(1, 2),), f16(2, 0)),
        ("v_dot2_i32_i16 v10, v1, v2, 1", (0xFFFF0002, 0x00050003), 1 + 6 - 5),
        ("v_mov_b32 v10, 0\nv_ashr_pk_i8_i32 v10, v1, v2, 4", (-(2**20), 0x50), 0x0580),
        (
            "s_set_gpr_idx_on 2, gpr_idx(SRC0)\nv_mov_b32 v4, v1\ns_set_gpr_idx_off\n"
            "v_mov_b32 v10, v4",
            (5, 6, 7),
            7,
        ),
        ("v_bitop3_b32 v10, v1, v2, v3 bitop3:0x1b", (0xF0, 0xCC, 0xAA), 0xFFFFFF1B),
        ("v_pk_add_f32 v[10:11], v[2:3], v[2:3] op_sel:[1,0]", (0, f32(1), f32(4)), bits(5)),
    ],
)
def test_cdna_instruction(body, inputs, expected):
    assert set(evaluate("gfx950", body, *inputs).tolist()) == {expected}


@pytest.mark.parametrize(
    ("body", "value", "scc"),
    [
        ("s_add_co_u32 s4, -1, 2", 1, 1),
        ("s_add_co_i32 s4, -1, 2", 1, 0),
        ("s_add_co_i32 s4, 0x7fffffff, 1", 2**31, 1),
        ("s_sub_co_u32 s4, 0, 1\ns_sub_co_ci_u32 s4, 5, 5", -1, 1),
        ("s_mov_b32 s4, 3\ns_mulk_i32 s4, 0xfffe", -6, 0),
        ("s_bfe_i32 s4, 0xe0, 0x40004", -2, 1),
        ("s_and_not1_b32 s4, 6, 7", 0, 0),
        ("s_mov_b32 s4, 8\ns_bitcmp1_b32 s4, 35", 8, 1),
        ("s_lshl_b64 s[4:5], 1, 40\ns_clz_i32_u64 s4, s[4:5]", 23, 1),
        ("s_mul_f32 s4, 0.5, 4.0\ns_cmp_gt_f32 s4, 1.0", bits(2), 1),
    ],
)
def test_scalar_instruction(body, value, scc):
    body += "\nv_mov_b32 v10, s4\ns_cselect_b32 s4, 1, 0\nv_mov_b32 v11, s4"
    assert evaluate("gfx1201", body, results=2)[:, 0].tolist() == [value % 2**32, scc]


KEPT = 99  # what a lane that is not written still holds


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("v_mov_b32_dpp v10, v0 quad_perm:[3,2,1,0]", LANE ^ 3),
        ("v_mov_b32_dpp v10, v0 dpp8:[1,0,3,2,5,4,7,6]", LANE ^ 1),
        ("v_mov_b32_dpp v10, v0 row_shr:3", np.where(LANE % 16 < 3, KEPT, LANE - 3)),
        ("v_mov_b32_dpp v10, v0 row_shl:3 bound_ctrl:1", np.where(LANE % 16 > 12, 0, LANE + 3)),
        ("v_mov_b32_dpp v10, v0 row_ror:1", np.roll(LANE.reshape(4, 16), 1, axis=1).ravel()),
        ("v_mov_b32_dpp v10, v0 row_mirror", LANE.reshape(4, 16)[:, ::-1].ravel()),
        ("v_mov_b32_dpp v10, v0 wave_rol:1", np.roll(LANE, -1)),
        ("v_mov_b32_dpp v10, v0 wave_shr:1", np.where(LANE, LANE - 1, KEPT)),
        ("v_mov_b32_dpp v10, v0 row_bcast:15 row_mask:0xa", np.repeat([KEPT, 15, KEPT, 47], 16)),
        ("v_mov_b32_dpp v10, v0 row_bcast:31 row_mask:0xc", np.repeat([KEPT, 31], 32)),
        (
            "v_mov_b32_dpp v10, v0 row_share:2 bank_mask:0x1",
            np.where(LANE % 16 < 4, LANE // 16 * 16 + 2, KEPT),
        ),
        ("s_mov_b64 exec, 13\nv_mov_b32_dpp v10, v0 row_xmask:1", [KEPT, KEPT, 3, 2] + [KEPT] * 60),
        ("ds_swizzle_b32 v10, v0 offset:swizzle(SWAP,16)", LANE ^ 16),
        ("ds_swizzle_b32 v10, v0 offset:swizzle(BROADCAST,8,3)", LANE // 8 * 8 + 3),
        ('ds_swizzle_b32 v10, v0 offset:swizzle(BITMASK_PERM,"01pip")', (LANE & 39 | 8) ^ 2),
        ("ds_bpermute_b32 v10, v30, v0 offset:8", np.roll(LANE, -2)),
        ("ds_permute_b32 v10, v30, v0 offset:8", np.roll(LANE, 2)),
        ("v_permlane32_swap_b32 v10, v0", np.where(LANE < 32, KEPT, LANE - 32)),
        ("v_permlane16_swap_b32 v0, v10", np.where(LANE & 16, KEPT, LANE + 16)),
        ("s_mov_b64 exec, 0\nv_writelane_b32 v10, 7, 40", np.where(LANE == 40, 7, KEPT)),
        ("v_mbcnt_lo_u32_b32 v10, -1, 0\nv_mbcnt_hi_u32_b32 v10, -1, v10", LANE),
        (
            "s_mov_b64 exec, 24\nv_readfirstlane_b32 s4, v0\ns_mov_b64 exec, -1\nv_mov_b32 v10, s4",
            [3] * 64,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lanes(text, source):
    np.testing.assert_array_equal(evaluate("gfx950", f"v_mov_b32 v10, {KEPT}\n{text}"), source)


def test_comparison_clears_the_bits_of_disabled_lanes():
    body = "s_mov_b32 exec_lo, 0xff\nv_cmp_le_u32 vcc_lo, 4, v0\ns_mov_b32 exec_lo, -1"
    assert evaluate("gfx1100", f"{body}\nv_mov_b32 v10, vcc_lo")[0] == 0xF0


def test_buffer_range_is_checked_word_by_word():
    descriptor = "s_mov_b64 s[4:5], s[30:31]\ns_mov_b32 s6, 40\ns_mov_b32 s7, 0x31027000"
    data = 100 + np.arange(32)
    body = f"{descriptor}\nbuffer_load_b64 v[10:11], v30, s[4:7], 0 offen"
    first, second = evaluate("gfx1100", body, data, results=2)
    np.testing.assert_array_equal(first, np.where(data < 110, data, 0))
    np.testing.assert_array_equal(second, np.where(data < 109, data + 1, 0))


def test_d16_loads_keep_the_other_half():
    body = "v_mov_b32 v10, 7\nglobal_load_d16_hi_i8 v10, v30, s[30:31] offset:1"
    assert evaluate("gfx1100", body, 0xFE00)[0] == 0xFFFE0007


def test_atomics_return_a_different_value_to_each_lane():
    body = "v_mov_b32 v2, 0\nds_store_b32 v2, v2\nds_add_rtn_u32 v10, v2, v1"
    assert sorted(evaluate("gfx1100", body, 3, lds=4)) == list(range(0, 96, 3))


def test_constant_data_is_found_relative_to_the_program_counter():
    body = """
        s_getpc_b64 s[4:5]
        s_add_u32 s4, s4, table@rel32@lo+8
        s_addc_u32 s5, s5, table@rel32@hi+16
        s_load_dword s4, s[4:5], 0x4
        v_mov_b32 v10, s4
        .section .rodata
        .byte 1
        .p2align 2
        table:
        .long 10
        .ascii "\\024\\000\\000\\000"
        .long 30
        .text
    """
    assert evaluate("gfx942", body)[0] == 30


def test_long_branches_go_through_a_register():
    body = """
        v_mov_b32 v10, 1
        s_getpc_b64 s[4:5]
        .Lpost_getpc0:
        s_add_u32 s4, s4, (.Lfar-.Lpost_getpc0)&4294967295
        s_addc_u32 s5, s5, (.Lfar-.Lpost_getpc0)>>32
        s_setpc_b64 s[4:5]
        v_mov_b32 v10, 2
        .Lfar:
    """
    assert evaluate("gfx942", body)[0] == 1


def test_fp64_fma_rounds_once():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 64)) * 10.0 ** rng.integers(-150, 150, (2, 64))
    c = np.where(LANE % 2, -a * b, a * b * rng.standard_normal(64))
    words = [word for value in (a, b, c) for word in value.view(np.uint32).reshape(64, 2).T]
    result = evaluate("gfx942", "v_fma_f64 v[10:11], v[1:2], v[3:4], v[5:6]", *words, results=2)
    exact = [
        math.prod(map(Fraction, row[:2])) + Fraction(row[2]) for row in zip(a, b, c, strict=True)
    ]
    assert result.T.copy().view(np.float64)[:, 0].tolist() == list(map(float, exact))
