"""The vector ALU: operations on one value in each lane."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..memory import Array
from . import numerics as n
from .alu import Function, Op, table
from .formats import BF16, F16, FORMATS, I16, U16, Format, join_halves, split_halves

_ORDERINGS: dict[str, Function] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
FLOAT_COMPARISONS: dict[str, Function] = {
    **_ORDERINGS,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    "neq": np.not_equal,
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
}
_FLOATS: dict[str, type[np.floating]] = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
_TRANSCENDENTALS: dict[str, n.Unary] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda a: 1 / np.sqrt(a),
    "exp": np.exp2,
    "log": np.log2,
    "sin": lambda turns: np.sin(2 * np.pi * np.fmod(turns, 1)),
    "cos": lambda turns: np.cos(2 * np.pi * np.fmod(turns, 1)),
}


def _reversed(function: Function) -> Function:
    return lambda a, b, *rest: function(b, a, *rest)


def _chain(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _select(if_false: Array, if_true: Array, condition: Array) -> Array:
    return if_false ^ (if_false ^ if_true) * condition  # several times faster than np.where


def _extrema(
    type_: str, low: str, high: str, least: Function, most: Function, tag: str = ""
) -> Iterator[tuple[str, Op]]:
    """The family of minima and maxima whose names are built from `low` and `high`."""
    two, three = f"{type_} <- {type_} {type_}", f"{type_} <- {type_} {type_} {type_}"
    yield f"v_{low}{tag}_{type_}", Op(two, least)
    yield f"v_{high}{tag}_{type_}", Op(two, most)
    yield f"v_{low}3{tag}_{type_}", Op(three, _chain(least, least))
    yield f"v_{high}3{tag}_{type_}", Op(three, _chain(most, most))
    yield f"v_{low}{high}{tag}_{type_}", Op(three, _chain(least, most))
    yield f"v_{high}{low}{tag}_{type_}", Op(three, _chain(most, least))
    yield f"v_med3{tag}_{type_}", Op(three, n.median)


def _comparison(name: str, sources: str, function: Function) -> Iterator[tuple[str, Op]]:
    yield f"v_cmp_{name}", Op(f"mask <- {sources}", function)
    yield f"v_cmpx_{name}", Op(f"mask@exec <- {sources}", function)


def _float_ops(f: str) -> Iterator[tuple[str, Op]]:
    dtype = _FLOATS[f]
    one, two, three = f"{f} <- {f}", f"{f} <- {f} {f}", f"{f} <- {f} {f} {f}"
    fma = n.fma_f64 if f == "f64" else n.fma
    integer = "i16" if f == "f16" else "i32"
    yield from {
        f"v_add_{f}": Op(two, np.add),
        f"v_sub_{f}": Op(two, np.subtract),
        f"v_subrev_{f}": Op(two, _reversed(np.subtract)),
        f"v_mul_{f}": Op(two, np.multiply),
        f"v_fma_{f} v_fmaak_{f} v_fmamk_{f}": Op(three, fma),
        f"v_fmac_{f}": Op(f"{two} {f}@dst", fma),
        f"v_floor_{f}": Op(one, np.floor),
        f"v_ceil_{f}": Op(one, np.ceil),
        f"v_trunc_{f}": Op(one, np.trunc),
        f"v_rndne_{f}": Op(one, np.rint),
        f"v_fract_{f}": Op(one, lambda a: n.fraction(a, dtype)),
        f"v_ldexp_{f}": Op(f"{one} {integer}", np.ldexp),
        f"v_frexp_mant_{f}": Op(one, lambda a: np.frexp(a)[0]),
        f"v_frexp_exp_{integer}_{f}": Op(f"{integer} <- {f}", n.frexp_exponent),
        f"v_div_fixup_{f}": Op(three, n.div_fixup),
    }.items()
    if f != "f16":
        yield f"v_div_scale_{f}", Op(f"{f} mask <- {f} {f} {f}", n.div_scale)
        yield f"v_div_fmas_{f}", Op(f"{three} mask@vcc", n.div_fmas)
    for name, function in _TRANSCENDENTALS.items():
        unit = function if f == "f64" else n.approximation(function)
        yield f"v_{name}_{f} v_s_{name}_{f}", Op(one, unit)
    yield from _extrema(f, "min", "max", np.fmin, np.fmax)
    yield from _extrema(f, "min", "max", np.fmin, np.fmax, tag="_num")
    yield from _extrema(f, "minimum", "maximum", np.minimum, np.maximum)
    for name, comparison in FLOAT_COMPARISONS.items():
        yield from _comparison(f"{name}_{f}", f"{f} {f}", comparison)
    yield from _comparison(f"class_{f}", f"{f} u16", lambda a, b: n.is_in_class(a, b, dtype))


def _integer_ops(t: str) -> Iterator[tuple[str, Op]]:
    for name, comparison in (_ORDERINGS | {"ne": np.not_equal}).items():
        yield from _comparison(f"{name}_{t}", f"{t} {t}", comparison)
    if t in ("i64", "u64"):
        return
    two = f"{t} <- {t} {t}"
    yield f"v_add_{t} v_add_nc_{t}", Op(two, np.add, saturates=True)
    yield f"v_sub_{t} v_sub_nc_{t}", Op(two, np.subtract, saturates=True)
    yield f"v_subrev_{t} v_subrev_nc_{t}", Op(two, _reversed(np.subtract), saturates=True)
    yield from _extrema(t, "min", "max", np.minimum, np.maximum)


def _multiplications(sign: str) -> dict[str, Op]:
    half, word, pair = f"{sign}16", f"{sign}32", f"{sign}64"
    two = f"{word} <- {word} {word}"
    multiply_add = _chain(np.multiply, np.add)

    def multiply_24(a: Array, b: Array) -> Array:
        return n.low_24(a) * n.low_24(b)

    return {
        f"v_mul_lo_{half}": Op(f"{half} <- {half} {half}", np.multiply),
        f"v_mul_lo_{word}": Op(two, np.multiply),
        f"v_mul_hi_{word}": Op(two, n.multiply_high),
        f"v_mul_{word}_{sign}24": Op(two, multiply_24),
        f"v_mul_hi_{word}_{sign}24": Op(
            two, lambda a, b: n.multiply_high(n.low_24(a), n.low_24(b))
        ),
        f"v_mad_{word}_{sign}24": Op(f"{two} {word}", _chain(multiply_24, np.add)),
        f"v_mad_{half} v_mad_legacy_{half}": Op(
            f"{half} <- {half} {half} {half}", multiply_add, saturates=True
        ),
        f"v_mad_{word}_{half}": Op(
            f"{word} <- {half} {half} {word}",
            lambda a, b, c: a.astype(c.dtype) * b + c,
            saturates=True,
        ),
        f"v_mad_{pair}_{word} v_mad_co_{pair}_{word}": Op(
            f"{pair} mask <- {word} {word} {pair}", n.multiply_add_64
        ),
    }


def _bitwise(bits: int) -> dict[str, Op]:
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    count = "u16" if bits == 16 else "u32"
    return {
        f"v_mov_{b}": Op(f"{u} <- {u}", n.identity),
        f"v_not_{b}": Op(f"{u} <- {u}", np.invert),
        f"v_and_{b}": Op(f"{u} <- {u} {u}", np.bitwise_and),
        f"v_or_{b}": Op(f"{u} <- {u} {u}", np.bitwise_or),
        f"v_xor_{b}": Op(f"{u} <- {u} {u}", np.bitwise_xor),
        f"v_cndmask_{b}": Op(f"{u} <- {u} {u} mask", _select),
        f"v_swap_{b}": Op(f"{u} {u} <- {u}@dst {u}@src", lambda a, b: (b.copy(), a.copy())),
        f"v_lshlrev_{b}": Op(f"{u} <- {count} {u}", _reversed(n.shift_left)),
        f"v_lshrrev_{b}": Op(f"{u} <- {count} {u}", _reversed(n.shift_right)),
        f"v_ashrrev_{i}": Op(f"{i} <- {count} {i}", _reversed(n.shift_right)),
    }


def _conversions() -> Iterator[tuple[str, Op]]:
    for pair in ("f32_f16", "f16_f32", "f64_f32", "f32_f64", "f32_bf16", "u32_u16", "i32_i16"):
        yield f"v_cvt_{pair}", Op(pair.replace("_", " <- "), n.identity)
    for f, bits in ("f16", 16), ("f32", 32), ("f64", 32):
        for integer in f"i{bits}", f"u{bits}":
            truncate = n.to_integer(np.dtype(FORMATS[integer].dtype).type)
            yield f"v_cvt_{f}_{integer}", Op(f"{f} <- {integer}", n.identity)
            yield f"v_cvt_{integer}_{f}", Op(f"{integer} <- {f}", truncate)
    for byte in range(4):
        yield f"v_cvt_f32_ubyte{byte}", Op("f32 <- u32", lambda a, k=byte: a >> 8 * k & 0xFF)


def _dot2(element: Format) -> Function:
    def run(a: Array, b: Array, c: Array) -> Array:
        (a_low, a_high), (b_low, b_high) = split_halves(a, element), split_halves(b, element)
        return n.fma(a_high, b_high, n.fma(a_low, b_low, c))

    return run


def _integer_dot2(element: Format) -> Function:
    def run(a: Array, b: Array, c: Array) -> Array:
        pairs = zip(split_halves(a, element), split_halves(b, element), strict=True)
        return c + sum(x.astype(c.dtype) * y for x, y in pairs)

    return run


def dot4(a_signed: bool, b_signed: bool) -> Op:
    """The dot product of four bytes with four bytes, plus a word."""

    def byte(word: Array, index: int, signed: bool) -> Array:
        return (word >> 8 * index).astype(np.int8 if signed else np.uint8).astype(np.int32)

    def run(a: Array, b: Array, c: Array) -> Array:
        return c + sum(byte(a, k, a_signed) * byte(b, k, b_signed) for k in range(4))

    total = "i32" if a_signed or b_signed else "u32"
    return Op(f"{total} <- u32 u32 {total}", run, saturates=True)


def _funnel_shift(high: Array, low: Array, count: Array) -> Array:
    return (n.wide(high) << 32 | low) >> (count & 31)


def _lanes_below(first: int) -> Function:
    """`v_mbcnt`: counts the bits of a half of a lane mask that stand for lower lanes."""

    def run(bits: Array, total: Array, lane: Array) -> Array:
        below = (1 << np.clip(lane.astype(np.int64) - first, 0, 32)) - 1
        return n.count_ones(bits & below.astype(np.uint32)) + total

    return run


def _unfused_mad(a: Array, b: Array, c: Array) -> Array:
    return n.flush(n.flush(n.flush(a) * n.flush(b)) + n.flush(c))


def _pack_saturated(low: int, high: int) -> Function:
    return lambda a, b: join_halves(np.clip(a, low, high), np.clip(b, low, high), U16)


def _saturated_bytes(a: Array, b: Array, low: int) -> Array:
    """Two bytes, each limited to the 256 values from `low`."""
    return np.clip(a, low, low + 255) & 0xFF | (np.clip(b, low, low + 255) & 0xFF) << 8


def _shift_to_bytes(low: int) -> Function:
    return lambda a, b, by: _saturated_bytes(n.shift_right(a, by), n.shift_right(b, by), low)


_ONE, _TWO, _THREE = "u32 <- u32", "u32 <- u32 u32", "u32 <- u32 u32 u32"
_CARRY_OUT, _CARRY_IN = "u32 mask <- u32 u32", "u32 mask <- u32 u32 mask"
_to_i32 = n.to_integer(np.int32)

OPS = table(
    {
        **{name: op for f in _FLOATS for name, op in _float_ops(f)},
        **{
            name: op
            for s in "iu"
            for bits in (16, 32, 64)
            for name, op in _integer_ops(f"{s}{bits}")
        },
        **_multiplications("i"),
        **_multiplications("u"),
        **_bitwise(16),
        **_bitwise(32),
        **_bitwise(64),
        **dict(_conversions()),
        "v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32": Op(_ONE, n.identity),
        # Carries
        "v_add_co_u32": Op(_CARRY_OUT, n.add_with_carry),
        "v_sub_co_u32": Op(_CARRY_OUT, n.subtract_with_borrow),
        "v_subrev_co_u32": Op(_CARRY_OUT, _reversed(n.subtract_with_borrow)),
        "v_addc_co_u32 v_add_co_ci_u32": Op(_CARRY_IN, n.add_with_carry),
        "v_subb_co_u32 v_sub_co_ci_u32": Op(_CARRY_IN, n.subtract_with_borrow),
        "v_subbrev_co_u32 v_subrev_co_ci_u32": Op(_CARRY_IN, _reversed(n.subtract_with_borrow)),
        # Two integer operations in one
        "v_add3_u32": Op(_THREE, _chain(np.add, np.add)),
        "v_or3_b32": Op(_THREE, _chain(np.bitwise_or, np.bitwise_or)),
        "v_xor3_b32": Op(_THREE, _chain(np.bitwise_xor, np.bitwise_xor)),
        "v_and_or_b32": Op(_THREE, _chain(np.bitwise_and, np.bitwise_or)),
        "v_xad_u32": Op(_THREE, _chain(np.bitwise_xor, np.add)),
        "v_lshl_add_u32": Op(_THREE, _chain(n.shift_left, np.add)),
        "v_lshl_or_b32": Op(_THREE, _chain(n.shift_left, np.bitwise_or)),
        "v_add_lshl_u32": Op(_THREE, _chain(np.add, n.shift_left)),
        "v_lshl_add_u64": Op("u64 <- u64 u32 u64", lambda a, b, c: n.shift_left(a, b & 7) + c),
        "v_sad_u32": Op(_THREE, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
        # Bits and bytes
        "v_xnor_b32": Op(_TWO, lambda a, b: ~(a ^ b)),
        "v_bfe_u32": Op(_THREE, lambda a, start, width: n.bit_field(a, start, width & 31)),
        "v_bfe_i32": Op(
            "i32 <- i32 u32 u32", lambda a, start, width: n.bit_field(a, start, width & 31)
        ),
        "v_bfi_b32": Op(_THREE, lambda mask, a, b: mask & a | ~mask & b),
        "v_bfm_b32": Op(_TWO, n.bit_mask),
        "v_bfrev_b32": Op(_ONE, n.reverse_bits),
        "v_alignbit_b32": Op(_THREE, _funnel_shift),
        "v_alignbyte_b32": Op(_THREE, lambda high, low, count: _funnel_shift(high, low, 8 * count)),
        "v_perm_b32": Op(_THREE, n.permute_bytes),
        "v_bcnt_u32_b32": Op(_TWO, lambda a, b: n.count_ones(a) + b),
        "v_mbcnt_lo_u32_b32": Op(f"{_TWO} u32@lane", _lanes_below(0)),
        "v_mbcnt_hi_u32_b32": Op(f"{_TWO} u32@lane", _lanes_below(32)),
        "v_ffbh_u32 v_clz_i32_u32": Op("i32 <- u32", n.leading_zeros),
        "v_ffbl_b32 v_ctz_i32_b32": Op("i32 <- u32", n.trailing_zeros),
        "v_ffbh_i32 v_cls_i32": Op("i32 <- i32", n.leading_sign_bits),
        # Floats of one size only
        "v_fma_legacy_f16": Op("f16 <- f16 f16 f16", n.fma),
        "v_div_fixup_legacy_f16": Op("f16 <- f16 f16 f16", n.div_fixup),
        "v_rcp_iflag_f32": Op("f32 <- f32", n.approximation(np.reciprocal)),
        "v_mad_f32 v_madak_f32 v_madmk_f32": Op("f32 <- f32 f32 f32", _unfused_mad),
        "v_mac_f32": Op("f32 <- f32 f32 f32@dst", _unfused_mad),
        "v_mul_legacy_f32 v_mul_dx9_zero_f32": Op(
            "f32 <- f32 f32", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b)
        ),
        "v_trig_preop_f64": Op("f64 <- f64 u32", n.trig_preop),
        "v_cvt_flr_i32_f32 v_cvt_floor_i32_f32": Op("i32 <- f32", lambda a: _to_i32(np.floor(a))),
        "v_cvt_rpi_i32_f32 v_cvt_nearest_i32_f32": Op(
            "i32 <- f32", lambda a: _to_i32(np.floor(a + 0.5))
        ),
        # Two values into one word
        "v_pack_b32_f16": Op("u32 <- f16x1 f16x1", lambda a, b: join_halves(a, b, U16)),
        "v_cvt_pk_f16_f32": Op("u32 <- f32 f32", lambda a, b: join_halves(a, b, F16)),
        "v_cvt_pk_bf16_f32": Op("u32 <- f32 f32", lambda a, b: join_halves(a, b, BF16)),
        "v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32": Op(
            "u32 <- f32 f32",
            lambda a, b: join_halves(n.truncate_to_f16(a), n.truncate_to_f16(b), U16),
        ),
        "v_cvt_pk_u16_u32": Op(_TWO, _pack_saturated(0, 0xFFFF)),
        "v_cvt_pk_i16_i32": Op("u32 <- i32 i32", _pack_saturated(-0x8000, 0x7FFF)),
        "v_sat_pk_u8_i16": Op("u16 <- u32", lambda a: _saturated_bytes(*split_halves(a, I16), 0)),
        "v_ashr_pk_u8_i32": Op("u16 <- i32 i32 u32", _shift_to_bytes(0)),
        "v_ashr_pk_i8_i32": Op("u16 <- i32 i32 u32", _shift_to_bytes(-128)),
        # Dot products
        "v_dot2_u32_u16": Op(_THREE, _integer_dot2(U16), saturates=True),
        "v_dot2_i32_i16": Op("i32 <- u32 u32 i32", _integer_dot2(I16), saturates=True),
        "v_dot2c_i32_i16": Op("i32 <- u32 u32 i32@dst", _integer_dot2(I16)),
        "v_dot2_f32_f16": Op("f32 <- f16x2 f16x2 f32", _dot2(F16)),
        "v_dot2_f32_bf16": Op("f32 <- bf16x2 bf16x2 f32", _dot2(BF16)),
        "v_dot2_f16_f16": Op("f16 <- f16x2 f16x2 f16", _dot2(F16)),
        "v_dot2_bf16_bf16": Op("bf16 <- bf16x2 bf16x2 bf16", _dot2(BF16)),
        "v_dot2c_f32_f16 v_dot2acc_f32_f16": Op("f32 <- f16x2 f16x2 f32@dst", _dot2(F16)),
        "v_dot2c_f32_bf16 v_dot2acc_f32_bf16": Op("f32 <- bf16x2 bf16x2 f32@dst", _dot2(BF16)),
        "v_dot4_i32_i8": dot4(True, True),
        "v_dot4_u32_u8": dot4(False, False),
        "v_dot4c_i32_i8": replace(dot4(True, True), signature="i32 <- u32 u32 i32@dst"),
    }
)

DUAL_OPS = {
    **{name.replace("v_", "v_dual_", 1): op for name, op in OPS.items() if "32" in name},
    "v_dual_cndmask_b32": Op(f"{_TWO} mask@vcc", _select),
}
