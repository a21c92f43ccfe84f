"""The number formats of operands, and how their bits become numpy values and back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..memory import Array


@dataclass(frozen=True)
class Format:
    """How to interpret an operand.

    Floats narrower than 32 bits are computed on as float32, and rounded when they are written.
    """

    bits: int
    dtype: type[np.generic]  # of the values
    literal: str  # the format of a constant that is written as a float, such as `1.0`
    widen: Callable[[Array], Array] | None = None
    narrow: Callable[[Array], Array] | None = None

    @functools.cached_property
    def storage(self) -> np.dtype:
        return np.dtype(f"u{self.bits // 8}")

    @property
    def is_float(self) -> bool:
        return issubclass(self.dtype, np.floating)

    def decode(self, raw: Array) -> Array:
        return self.widen(raw) if self.widen else raw.view(self.dtype)

    def encode(self, values: Array) -> Array:
        if self.narrow:
            return self.narrow(values)
        return values.astype(self.dtype, copy=False).view(self.storage)


@functools.cache
def _all_halves() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _from_f16(raw: Array) -> Array:
    return _all_halves().take(raw)  # twice as fast as numpy's own conversion


def _to_f16(values: Array) -> Array:
    return values.astype(np.float16).view(np.uint16)


def _from_bf16(raw: Array) -> Array:
    return (raw.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values: Array) -> Array:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), bits >> 16 | 0x40, nearest_even).astype(np.uint16)


FORMATS = {
    "u8": Format(8, np.uint8, "f32"),
    "i8": Format(8, np.int8, "f32"),
    "u16": Format(16, np.uint16, "f32"),
    "i16": Format(16, np.int16, "f32"),
    "u32": Format(32, np.uint32, "f32"),
    "i32": Format(32, np.int32, "f32"),
    "u64": Format(64, np.uint64, "f64"),
    "i64": Format(64, np.int64, "f64"),
    "f16": Format(16, np.float32, "f16", _from_f16, _to_f16),
    "bf16": Format(16, np.float32, "bf16", _from_bf16, _to_bf16),
    "f32": Format(32, np.float32, "f32"),
    "f64": Format(64, np.float64, "f64"),
    # The undecoded bits of one or two 16-bit floats.
    "f16x1": Format(16, np.uint16, "f16"),
    "f16x2": Format(32, np.uint32, "f16"),
    "bf16x2": Format(32, np.uint32, "bf16"),
}
U16, I16, U32, U64, I64 = (FORMATS[name] for name in ("u16", "i16", "u32", "u64", "i64"))
F16, BF16, F32 = (FORMATS[name] for name in ("f16", "bf16", "f32"))


def split_halves(words: Array, element: Format) -> tuple[Array, Array]:
    """The low and the high 16-bit value in each word."""
    return element.decode(words.astype(np.uint16)), element.decode((words >> 16).astype(np.uint16))


def join_halves(low: Array, high: Array, element: Format) -> Array:
    """Two 16-bit values in each word."""
    return element.encode(low).astype(np.uint32) | element.encode(high).astype(np.uint32) << 16


@functools.cache
def float8(name: str, fnuz: bool) -> Format:
    """AMD's "fp8" (E4M3) or "bf8" (E5M2), in CDNA3's variant or in OCP's."""
    mantissa_bits = {"fp8": 3, "bf8": 2}[name]
    bias = (1 << (6 - mantissa_bits)) - 1 + fnuz
    exponent, mantissa = np.divmod(np.arange(129), 1 << mantissa_bits)
    significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
    ladder = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    # The code after that of the largest finite value, which is also what overflow gives.
    overflow = 0x80 if fnuz else {"fp8": 0x7F, "bf8": 0x7C}[name]
    magnitudes = np.where(np.arange(128) < overflow, ladder[:128], np.nan)
    if overflow == 0x7C:
        magnitudes[overflow] = np.inf
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    if fnuz:
        table[0x80] = np.nan
    midpoints = (ladder[:overflow] + ladder[1 : overflow + 1]) / 2

    def narrow(values: Array) -> Array:
        down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
        code = np.where(down % 2 == 0, down, up)  # they differ only in a tie
        code = np.where(np.isnan(values), 0x80 if fnuz else 0x7F, code)
        negative = np.signbit(values) & ((code != 0) | (not fnuz))
        return (code | negative << 7).astype(np.uint8)

    return Format(8, np.float32, "f32", table.take, narrow)
