"""Arithmetic that numpy does not have, or has with other edge cases than the hardware."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..memory import Array
from .formats import F16

Unary = Callable[[Array], Array]


def identity(value: Array) -> Array:
    """Moves and conversions: reading and writing the operands does all the work."""
    return value


# Integers


def wide(value: Array) -> Array:
    """A 32-bit integer as a 64-bit one of the same signedness."""
    return value.astype(f"{value.dtype.kind}8")


def shift_count(count: Array, value: Array) -> Array:
    """The bits of `count` that a shift of `value` uses."""
    return (count & (8 * value.itemsize - 1)).astype(value.dtype, copy=False)


def shift_left(value: Array, count: Array) -> Array:
    return value << shift_count(count, value)


def shift_right(value: Array, count: Array) -> Array:
    return value >> shift_count(count, value)


def low_24(value: Array) -> Array:
    return value << 8 >> 8


def multiply_high(a: Array, b: Array) -> Array:
    return wide(a) * wide(b) >> 32


def add_with_carry(a: Array, b: Array, carry: Array | None = None) -> tuple[Array, Array]:
    partial = a + b
    if carry is None:
        return partial, partial < a
    total = partial + carry
    return total, (partial < a) | (total < partial)


def subtract_with_borrow(a: Array, b: Array, borrow: Array | None = None) -> tuple[Array, Array]:
    partial = a - b
    if borrow is None:
        return partial, a < b
    return partial - borrow, (a < b) | (partial < borrow)


def multiply_add_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The sum and its 65th bit."""
    product = wide(a) * wide(b)
    total = product + c
    if total.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def bit_field(value: Array, start: Array, width: Array) -> Array:
    """`width` bits from bit `start`, extended as the type of `value` demands."""
    bits = 8 * value.itemsize
    spare = (bits - np.clip(width, 1, bits)).astype(value.dtype)
    return (shift_right(value, start) << spare >> spare) * (width != 0)


def bit_mask(width: Array, start: Array, dtype: type[np.generic] = np.uint32) -> Array:
    one: Array = np.ones((1, 1), dtype)
    return shift_left(shift_left(one, width) - one, start)


def _bytes(value: Array) -> Array:
    return np.ascontiguousarray(value)[..., None].view(np.uint8)


_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_ONES_IN_BYTE = _BITS_OF_BYTE.sum(axis=1, dtype=np.uint32)
_REVERSED_BYTE = np.packbits(_BITS_OF_BYTE, axis=1, bitorder="little")[:, 0]


def count_ones(value: Array) -> Array:
    return _ONES_IN_BYTE[_bytes(value)].sum(axis=-1, dtype=np.uint32)


def reverse_bits(value: Array) -> Array:
    return _REVERSED_BYTE[_bytes(value.byteswap())].view(value.dtype)[..., 0]


def _bit_length(value: Array) -> Array:
    if value.itemsize == 8:  # too many bits for a double to hold exactly
        high, low = (value >> 32).astype(np.uint32), value.astype(np.uint32)
        return np.where(high != 0, 32 + _bit_length(high), _bit_length(low))
    return np.frexp(value.astype(np.float64))[1]


def leading_zeros(value: Array) -> Array:
    """Like the two below, -1 if there is no bit to find."""
    return np.where(value == 0, -1, 8 * value.itemsize - _bit_length(value))


def leading_sign_bits(value: Array) -> Array:
    return leading_zeros(np.where(value < 0, ~value, value).view(f"u{value.itemsize}"))


def trailing_zeros(value: Array) -> Array:
    return _bit_length(value & -value) - 1


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """`v_perm_b32`. Its selector is nearly always a constant, so we take one value at a time."""

    def byte(code: int) -> Array | int:
        if code < 8:
            return (low if code < 4 else high) >> 8 * (code % 4) & 0xFF
        if code < 12:
            return ((low if code < 10 else high) >> (31 if code % 2 else 15) & 1) * 0xFF
        return 0 if code == 12 else 0xFF

    result = None
    for selector in np.unique(selectors).tolist():
        word: Array = np.zeros((1, 1), np.uint32)
        for shift in range(0, 32, 8):
            word = word | byte(selector >> shift & 0xFF) << shift
        result = word if result is None else np.where(selectors == selector, word, result)
    assert result is not None
    return result


# Floats


def fma(a: Array, b: Array, c: Array) -> Array:
    """For float32 and narrower, whose product is exact as a double. The write rounds the sum."""
    product = np.multiply(a, b, dtype=np.float64)
    return np.add(product, c, out=product if product.shape == c.shape else None)


def fma_f64(a: Array, b: Array, c: Array, scale: Array | int = 0) -> Array:
    """(a * b + c) * 2**scale, by Dekker's exact product and Knuth's exact sum."""

    def split(value: Array) -> tuple[Array, Array]:
        spread = value * (2.0**27 + 1)
        high = spread - (spread - value)
        return high, value - high

    # Working on the significands keeps the intermediate values from overflowing or underflowing.
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    exponent = x_exponent + y_exponent
    z = np.ldexp(c, -exponent)
    (x_high, x_low), (y_high, y_low) = split(x), split(y)
    product = x * y
    product_error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    z_part = total - product
    total_error = (product - (total - z_part)) + (z - z_part)
    exact = _scaled_sum(total, total_error + product_error, exponent + scale)
    special = ~np.isfinite(total) | (product == 0)
    plain = np.where(np.isinf(c) & np.isfinite(product), c, a * b + c)
    return np.where(special, np.ldexp(plain, scale), exact)


def _scaled_sum(large: Array, small: Array, exponent: Array) -> Array:
    """(large + small) * 2**exponent, rounded only once even if it is a denormal."""
    total = large + small
    result = np.ldexp(total, exponent)
    lost = small - (total - large)
    half_a_denormal = np.ldexp(1.0, -1075 - exponent)
    false_tie = (np.abs(total - np.ldexp(result, -exponent)) == half_a_denormal) & (lost != 0)
    false_tie &= half_a_denormal != 0
    return np.where(false_tie, np.ldexp(np.nextafter(total, lost * np.inf), exponent), result)


def flush(value: Array) -> Array:
    """Denormals as zero."""
    return value * (np.abs(value) >= np.finfo(value.dtype).tiny)


def approximation(function: Unary) -> Unary:
    """The transcendental unit, which knows no denormals. We round correctly; it is within 1 ulp."""
    return lambda value: flush(function(flush(value).astype(np.float64)).astype(value.dtype))


def to_integer(dtype: type[np.integer]) -> Unary:
    """Truncates and saturates, and turns NaN into zero."""
    limits = np.iinfo(dtype)

    def convert(value: Array) -> Array:
        clipped = np.clip(value.astype(np.float64), limits.min, limits.max)
        return np.where(np.isnan(value), 0, clipped).astype(dtype)

    return convert


def truncate_to_f16(value: Array) -> Array:
    """The bits of the half that is next to `value` in the direction of zero."""
    nearest = F16.encode(value)
    return nearest - (np.abs(F16.decode(nearest)) > np.abs(value))


def fraction(value: Array, dtype: type[np.floating]) -> Array:
    return np.minimum(value - np.floor(value), np.nextafter(dtype(1), dtype(0)))


def frexp_exponent(value: Array) -> Array:
    return np.where(np.isfinite(value), np.frexp(value)[1], 0)


def median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def is_in_class(value: Array, classes: Array, dtype: type[np.floating]) -> Array:
    """Bits 0 and 1 of `classes` stand for NaN, and 2 to 9 for the rest from -inf to +inf."""
    size = np.abs(value)
    rank = (size > 0).astype(np.uint16) + (size >= np.finfo(dtype).tiny) + np.isinf(size)
    bit = np.left_shift(1, np.where(np.signbit(value), 5 - rank, 6 + rank), dtype=np.uint16)
    return np.where(np.isnan(value), 3, bit) & classes != 0


# IEEE division is a Newton iteration between `div_scale`, which moves the operands away from
# overflow and denormals, and `div_fmas` and `div_fixup`, which undo that and treat special values.
# For each size of float: the power of two to scale by, and the gap in exponents that calls for it.
_DIVISION = {4: (64, 96), 8: (128, 768)}


def div_scale(value: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scales `value`, which is one of the other two, and says whether the quotient changes."""
    power, gap = _DIVISION[value.itemsize]
    info = np.finfo(value.dtype)
    top, bottom = np.frexp(numerator)[1], np.frexp(denominator)[1]
    undefined = (numerator == 0) | (denominator == 0)
    value = np.where(undefined, np.nan, value) if undefined.any() else value.copy()
    if max(np.abs(top).max(), np.abs(bottom).max()) < gap // 2:
        return value, np.zeros((1, 1), bool)  # the usual case, in which none of those below applies
    huge_quotient = top - bottom >= gap
    tiny_quotient = np.abs(numerator / denominator) < info.tiny
    huge_denominator = np.abs(denominator) > 1 / info.tiny
    is_denominator, is_numerator = value == denominator, value == numerator
    cases = (
        (huge_quotient, power * is_denominator),
        (np.abs(denominator) < info.tiny, power),
        (huge_denominator & tiny_quotient, -power * is_denominator),
        (huge_denominator, -power),
        (tiny_quotient, power * is_numerator),
        (top <= info.minexp + info.nmant + 1, power),
    )
    exponent = np.select([case for case, _ in cases], [result for _, result in cases])
    return np.ldexp(value, exponent.astype(np.int32)), (huge_quotient | tiny_quotient) & ~undefined


def div_fmas(a: Array, b: Array, quotient: Array, rescale: Array) -> Array:
    """A scaled quotient is far from 1, on the same side as the true one."""
    power, _ = _DIVISION[quotient.itemsize]
    scale = (rescale * np.where(np.abs(quotient) >= 1, power, -power)).astype(np.int32)
    if quotient.itemsize == 8:
        return fma_f64(a, b, quotient, scale)
    return np.ldexp(fma(a, b, quotient), scale)


def div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Where the iteration cannot work, the answer is a zero, an infinity or a NaN."""
    exact = numerator / denominator
    ordinary = np.isfinite(exact) & (exact != 0)
    return np.where(ordinary, np.copysign(quotient, exact), exact)


@functools.cache
def _two_over_pi() -> int:
    """The first 1200 bits after the point, from Machin's formula."""
    one = 1 << 1280

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(300))

    return (2 * one << 1200) // (16 * arccot(5) - 4 * arccot(239))


def trig_preop(value: Array, segment: Array) -> Array:
    """53 bits of 2/pi, from as far along as reducing `value` as an angle needs."""
    exponent = (value.view(np.uint64) >> 52 & 0x7FF).astype(np.int32)
    shift = 53 * (segment & 31).astype(np.int32) + np.maximum(exponent - 1077, 0)
    shifts, which = np.unique(shift, return_inverse=True)
    bits = [(_two_over_pi() << each >> 1200 - 53) % 2**53 for each in shifts.tolist()]
    scale = -53 - shift + 128 * (exponent >= 1968)
    return np.ldexp(np.array(bits, np.float64)[which.reshape(shift.shape)], scale.astype(np.int32))
