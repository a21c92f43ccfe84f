"""Turn words and tables into the arithmetic that a kernel does for them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from inductor_rocm.ops.gemm.packed.reading import values
from inductor_rocm.ops.gemm.packed.reading.indices import Index, Term, Unreadable
from inductor_rocm.ops.gemm.packed.reading.values import (
    Bit,
    Formula,
    Place,
    Table,
    Value,
    Word,
    constant,
)
from inductor_rocm.ops.gemm.packed.recipe import E2M1
from inductor_rocm.ops.gemm.packed.reference import E2M1_VALUES

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Unsigned(Word):
    """Stored bits alone, which become a `Code`. The number has a sign only if they fill it."""

    @classmethod
    def of(cls, bits: Sequence[Bit]) -> Unsigned:
        return cls(tuple(bits), torch.int32 if len(bits) <= 32 else torch.int64)


def spelt_out(value: Word | Table) -> Value:
    """Return a formula for it, whose leaves are constants and `Unsigned` numbers."""
    if value.dtype not in (*WIDE_FLOATS, *INTEGERS, torch.bool):
        raise Unreadable(f"it computes with {value.dtype}")
    if isinstance(value, Word) and (table := values.as_table(value)) is None:
        return _assembled(value)
    table = values.pruned(value if isinstance(value, Table) else table)  # type: ignore[arg-type]
    return (closed_form(table) or _looked_up(table)) if table.bits else table


def closed_form(table: Table) -> Value | None:
    """An integer or a small float, perhaps shifted and scaled, that gives every entry exactly."""
    found = _linear(table) or _small_float(table)
    return found and cast(found, table.dtype)


def cast(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else Formula("cast", (value,), dtype)


def _with(op: str, value: Value, number: float, neutral: int) -> Value:
    if number == neutral:
        return value
    return Formula(op, (value, constant(number, value.dtype)), value.dtype)


def _linear(table: Table) -> Value | None:
    """`(code + start) * step`. A bit that lowers the value, as a sign bit does, is flipped."""
    entries = table.values.double().numpy()
    if not np.isfinite(entries).all() or np.abs(entries).max() > 2**52:
        return None
    gains = entries[1 << np.arange(len(table.bits))] - entries[0]
    order, step = np.argsort(np.abs(gains), kind="stable"), float(np.abs(gains).min())
    bits = [table.bits[at].flipped() if gains[at] < 0 else table.bits[at] for at in order]
    settings = np.arange(len(entries))
    codes = sum((settings >> at & 1 ^ int(gains[at] < 0)) << i for i, at in enumerate(order))
    if not step:
        return None
    if not table.dtype.is_floating_point:
        least = int(entries.min())
        steps = _with("mul", cast(Unsigned.of(bits), torch.int64), int(step), 1)
        return _with("add", steps, least, 0) if np.all(codes * step + least == entries) else None
    with np.errstate(all="ignore"):
        start = np.float32(entries.min() / step)
        if not ((np.float32(codes) + start) * np.float32(step) == entries).all():
            return None
    shifted = _with("add", cast(Unsigned.of(bits), torch.float32), float(start), 0)
    return _with("mul", shifted, step, 1)


def _small_float(table: Table) -> Value | None:
    known = {E2M1: torch.tensor(E2M1_VALUES)}
    known |= {dtype: torch.arange(256, dtype=torch.uint8).view(dtype).float() for dtype in FP8}
    entries = table.values.float()
    for dtype, numbers in known.items() if table.dtype.is_floating_point else ():
        if len(numbers) != len(entries):
            continue
        factor = entries[numbers == 1].item()
        scaled = numbers * factor
        if ((scaled == entries) | (scaled.isnan() & entries.isnan())).all():
            small = Formula("view", (Unsigned.of(table.bits),), dtype)
            return _with("mul", cast(small, torch.float32), factor, 1)
    return None


def _looked_up(table: Table) -> Value:
    """The entries become one more tensor for the kernel to read."""
    entries = table.values.float() if table.dtype.is_floating_point else table.values.long()
    width = 8 * entries.itemsize
    index = Term(cast(Unsigned.of(table.bits), torch.int64), len(entries))
    place = Place(entries, Index(terms={index: width}))
    word = Word(tuple(Bit(place, at) for at in range(width)), entries.dtype)
    return cast(_assembled(word), table.dtype)


def _assembled(word: Word) -> Value:
    """Put each run of stored bits in its place. Copies of a sign bit count as one."""
    bits: list[Any] = list(word.bits)
    wide = torch.int32 if word.dtype.itemsize <= 4 else torch.int64
    is_extended = isinstance(bits[-1], Bit) and bits[-1] == bits[-2]
    while is_extended and bits[-1] == bits[-2]:
        bits.pop()
    is_int32 = is_extended and len(bits) == 32 and all(isinstance(bit, Bit) for bit in bits)
    rest = sum(bit << at for at, bit in enumerate(bits) if isinstance(bit, int))
    if is_extended and not is_int32:
        bits[-1], rest = bits[-1].flipped(), rest - 2 ** (len(bits) - 1)
    total, at = None, 0
    for is_stored, run in itertools.groupby(bits, lambda bit: isinstance(bit, Bit)):
        members = list(run)
        if is_stored:
            part = cast(Unsigned.of(members), wide)
            if len(members) == 32 and wide == torch.int64 and not is_int32:
                part = _with("and", part, 2**32 - 1, -1)  # the cast has extended its top bit
            part = _with("shl", part, at, 0)
            total = Formula("or", (total, part), wide) if total else part
        at += len(members)
    assert total is not None
    total = _with("add", total, (rest + 2**63) % 2**64 - 2**63, 0)
    is_float = word.dtype.is_floating_point
    return Formula("view", (total,), word.dtype) if is_float else cast(total, word.dtype)
