"""The integer ops that only move bits, on words of any width."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from inductor_rocm.ops.gemm.packed.reading.values import Bit, Word

Bits = Sequence[Bit | int]


def converted(word: Word, dtype: torch.dtype) -> Word:
    """From one integer type to another."""
    bits = word.bits + (_sign(word),) * 64
    return Word(bits[: 8 * dtype.itemsize], dtype)


def applied(op: str, one: Word, other: Word) -> Word | None:
    """Both have the result's dtype. Return None where the op does more than move bits."""
    if op == "mul" and _number(one) is not None:
        one, other = other, one
    if op in _BY_BIT:
        bits = [_BY_BIT[op](*pair) for pair in zip(one.bits, other.bits, strict=True)]
        return None if None in bits else Word(tuple(bits), one.dtype)  # type: ignore[arg-type]
    count, width = _number(other), len(one.bits)
    if count is None:
        return None
    if op not in ("shl", "shr"):  # then the count is an exponent of two
        is_power = count.bit_count() == 1 and _sign(other) == 0
        rounds_to_zero = op in ("truncdiv", "fmod") and _sign(one) != 0
        if not is_power or rounds_to_zero:
            return None
        count = count.bit_length() - 1
    if count >= width:
        return None
    if op in ("shl", "mul"):
        return Word(((0,) * count + one.bits)[:width], one.dtype)
    if op in ("shr", "floordiv", "truncdiv"):
        return Word(one.bits[count:] + (_sign(one),) * count, one.dtype)
    if op in ("mod", "fmod"):
        return Word(one.bits[:count] + (0,) * (width - count), one.dtype)
    return None


def _sign(word: Word) -> Bit | int:
    return word.bits[-1] if word.dtype.is_signed else 0


def _number(word: Word) -> int | None:
    """Its bits as an unsigned number, if they are all constants."""
    numbers = [bit << at for at, bit in enumerate(word.bits) if isinstance(bit, int)]
    return sum(numbers) if len(numbers) == len(word.bits) else None


def _and(one: Bit | int, other: Bit | int) -> Bit | int | None:
    return 0 if 0 in (one, other) else other if one in (1, other) else one if other == 1 else None


def _or(one: Bit | int, other: Bit | int) -> Bit | int | None:
    return 1 if 1 in (one, other) else one if one == other else _add(one, other)


def _xor(one: Bit | int, other: Bit | int) -> Bit | int | None:
    if 1 not in (one, other):
        return _add(one, other)
    rest = other if one == 1 else one
    return rest.flipped() if isinstance(rest, Bit) else 1 - rest


def _add(one: Bit | int, other: Bit | int) -> Bit | int | None:
    """Where nothing is carried."""
    return other if one == 0 else one if other == 0 else None


def _sub(one: Bit | int, other: Bit | int) -> Bit | int | None:
    """Where nothing is borrowed."""
    return one if other == 0 else 0 if one == other else None


_BY_BIT: dict[str, Callable[[Bit | int, Bit | int], Bit | int | None]] = {
    "and": _and,
    "or": _or,
    "xor": _xor,
    "add": _add,
    "sub": _sub,
}
