"""The scalar ALU: one value for each wave, and the condition code SCC."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..memory import Array
from . import numerics as n
from . import vector
from .alu import Function, Op, table
from .formats import F16, FORMATS, split_halves

_COMPARISONS = {
    "eq": np.equal,
    "lg": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
}
# RDNA3.5 and later have these of the vector unit's float operations, under the same names.
_FLOAT_OPS = [
    *(
        f"{name}_{format_}"
        for name in ("add", "sub", "mul", "fmac", "ceil", "floor", "trunc", "rndne")
        for format_ in ("f16", "f32")
    ),
    *(
        f"{name}_{format_}"
        for name in ("min", "max", "min_num", "max_num", "minimum", "maximum")
        for format_ in ("f16", "f32")
    ),
    *("fmaak_f32", "fmamk_f32", "cvt_f32_i32", "cvt_f32_u32", "cvt_i32_f32", "cvt_u32_f32"),
    *("cvt_f16_f32", "cvt_f32_f16", "cvt_pk_rtz_f16_f32"),
]


def _tested(signature: str, function: Function) -> Op:
    """An operation that sets SCC if its result is not zero."""

    def run(*values: Array) -> tuple[Array, Array]:
        result = function(*values)
        return result, result != 0

    return Op(signature.replace("<-", "u32@scc <-"), run)


def _overflowing(function: Function) -> Function:
    """A signed operation that sets SCC if its result does not fit."""

    def run(a: Array, b: Array) -> tuple[Array, Array]:
        result = function(a, b)
        return result, result != function(n.wide(a), b)

    return run


def _save_exec(function: Function) -> Function:
    def run(source: Array, old: Array) -> tuple[Array, Array, Array]:
        new = function(source, old)
        return old.copy(), new, new != 0

    return run


def _shift_and_add(shift: int) -> Function:
    def run(a: Array, b: Array) -> tuple[Array, Array]:
        total = (n.wide(a) << shift) + b
        return total, total >> 32 != 0

    return run


def _bit_field(value: Array, field: Array) -> Array:
    return n.bit_field(value, field, field >> 16 & 0x7F)


def _bit(value: Array, index: Array) -> Array:
    return n.shift_left(np.ones_like(value), index)


def _bitwise(bits: int) -> Iterator[tuple[str, Op]]:
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    exec_ = f"{u}@exec" if bits == 64 else f"{u}@exec_lo"
    for name, function in _LOGIC.items():
        yield f"s_{name}_{b}", _tested(f"{u} <- {u} {u}", function)
        signature = f"{u} {exec_} u32@scc <- {u} {exec_}"
        yield f"s_{name}_saveexec_{b}", Op(signature, _save_exec(function))
    yield from {
        f"s_mov_{b}": Op(f"{u} <- {u}", n.identity),
        f"s_cmov_{b}": Op(f"{u} <- {u} {u}@dst u32@scc", lambda a, b, scc: np.where(scc, a, b)),
        f"s_cselect_{b}": Op(f"{u} <- {u} {u} u32@scc", lambda a, b, scc: np.where(scc, a, b)),
        f"s_not_{b}": _tested(f"{u} <- {u}", np.invert),
        f"s_lshl_{b}": _tested(f"{u} <- {u} u32", n.shift_left),
        f"s_lshr_{b}": _tested(f"{u} <- {u} u32", n.shift_right),
        f"s_ashr_{i}": _tested(f"{i} <- {i} u32", n.shift_right),
        f"s_bfe_{u}": _tested(f"{u} <- {u} u32", _bit_field),
        f"s_bfe_{i}": _tested(f"{i} <- {i} u32", _bit_field),
        f"s_bfm_{b}": Op(f"{u} <- u32 u32", lambda a, b: n.bit_mask(a, b, FORMATS[u].dtype)),
        f"s_brev_{b}": Op(f"{u} <- {u}", n.reverse_bits),
        f"s_bcnt0_i32_{b}": _tested(f"u32 <- {u}", lambda a: n.count_ones(~a)),
        f"s_bcnt1_i32_{b}": _tested(f"u32 <- {u}", n.count_ones),
        f"s_ff0_i32_{b}": Op(f"i32 <- {u}", lambda a: n.trailing_zeros(~a)),
        f"s_ff1_i32_{b} s_ctz_i32_{b}": Op(f"i32 <- {u}", n.trailing_zeros),
        f"s_flbit_i32_{b} s_clz_i32_{u}": Op(f"i32 <- {u}", n.leading_zeros),
        f"s_bitset0_{b}": Op(f"{u} <- {u}@dst u32", lambda a, index: a & ~_bit(a, index)),
        f"s_bitset1_{b}": Op(f"{u} <- {u}@dst u32", lambda a, index: a | _bit(a, index)),
        f"s_bitcmp0_{b}": Op(f"u32@scc <- {u} u32", lambda a, index: a & _bit(a, index) == 0),
        f"s_bitcmp1_{b}": Op(f"u32@scc <- {u} u32", lambda a, index: a & _bit(a, index) != 0),
    }.items()


def _comparisons() -> Iterator[tuple[str, Op]]:
    for name, function in _COMPARISONS.items():
        for type_ in "i32", "u32", "u64":
            yield f"s_cmp_{name}_{type_}", Op(f"u32@scc <- {type_} {type_}", function)
        for sign in "iu":
            yield f"s_cmpk_{name}_{sign}32", Op(f"u32@scc <- {sign}32 {sign}16", function)
    for name, comparison in vector.FLOAT_COMPARISONS.items():
        for type_ in "f16", "f32":
            yield f"s_cmp_{name}_{type_}", Op(f"u32@scc <- {type_} {type_}", comparison)


_WITH_CARRY = "u32 u32@scc <- u32 u32"

OPS = table(
    {
        **dict(_bitwise(32)),
        **dict(_bitwise(64)),
        **dict(_comparisons()),
        **{f"s_{name}": vector.OPS[f"v_{name}"] for name in _FLOAT_OPS},
        **{f"s_lshl{k}_add_u32": Op(_WITH_CARRY, _shift_and_add(k)) for k in range(1, 5)},
        "s_cvt_hi_f32_f16": Op("f32 <- u32", lambda a: split_halves(a, F16)[1]),
        "s_add_u32 s_add_co_u32": Op(_WITH_CARRY, n.add_with_carry),
        "s_sub_u32 s_sub_co_u32": Op(_WITH_CARRY, n.subtract_with_borrow),
        "s_addc_u32 s_add_co_ci_u32": Op(f"{_WITH_CARRY} u32@scc", n.add_with_carry),
        "s_subb_u32 s_sub_co_ci_u32": Op(f"{_WITH_CARRY} u32@scc", n.subtract_with_borrow),
        "s_add_i32 s_add_co_i32": Op("i32 u32@scc <- i32 i32", _overflowing(np.add)),
        "s_sub_i32 s_sub_co_i32": Op("i32 u32@scc <- i32 i32", _overflowing(np.subtract)),
        "s_addk_i32 s_addk_co_i32": Op("i32 u32@scc <- i32@dst i16", _overflowing(np.add)),
        "s_add_nc_u64": Op("u64 <- u64 u64", np.add),
        "s_sub_nc_u64": Op("u64 <- u64 u64", np.subtract),
        "s_mul_u64": Op("u64 <- u64 u64", np.multiply),
        "s_mul_i32": Op("i32 <- i32 i32", np.multiply),
        "s_mulk_i32": Op("i32 <- i32@dst i16", np.multiply),
        "s_mul_hi_u32": Op("u32 <- u32 u32", n.multiply_high),
        "s_mul_hi_i32": Op("i32 <- i32 i32", n.multiply_high),
        "s_min_i32": Op("i32 u32@scc <- i32 i32", lambda a, b: (np.minimum(a, b), a < b)),
        "s_min_u32": Op("u32 u32@scc <- u32 u32", lambda a, b: (np.minimum(a, b), a < b)),
        "s_max_i32": Op("i32 u32@scc <- i32 i32", lambda a, b: (np.maximum(a, b), a >= b)),
        "s_max_u32": Op("u32 u32@scc <- u32 u32", lambda a, b: (np.maximum(a, b), a >= b)),
        "s_abs_i32": _tested("i32 <- i32", np.abs),
        "s_absdiff_i32": _tested("i32 <- i32 i32", lambda a, b: np.abs(a - b)),
        "s_movk_i32 s_sext_i32_i16": Op("i32 <- i16", n.identity),
        "s_cmovk_i32": Op("i32 <- i16 i32@dst u32@scc", lambda a, b, scc: np.where(scc, a, b)),
        "s_sext_i32_i8": Op("i32 <- i8", n.identity),
        "s_flbit_i32 s_cls_i32": Op("i32 <- i32", n.leading_sign_bits),
        "s_flbit_i32_i64 s_cls_i32_i64": Op("i32 <- i64", n.leading_sign_bits),
        "s_pack_ll_b32_b16": Op("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b << 16),
        "s_pack_lh_b32_b16": Op("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
        "s_pack_hl_b32_b16": Op("u32 <- u32 u32", lambda a, b: a >> 16 | b << 16),
        "s_pack_hh_b32_b16": Op("u32 <- u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
    }
)
