"""What is known of one element of a tensor in the graph, in terms of the stored bits.

Shifts and masks only move bits, so a `Word` follows each bit. An element that depends on at most
eight bits becomes a `Table`, which is filled by running the model's own op on every input. So two
spellings of the same function give the same table, whatever they do on the way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inductor_rocm.ops.gemm.packed.reading.indices import Index, Region
from inductor_rocm.ops.gemm.packed.reference import SIGNED

TABLE_BITS = 8


@dataclass(frozen=True, eq=False)
class Place:
    """An element of a tensor that the kernel will be given."""

    tensor: Any  # a node of the graph, or a constant table
    bits: Index  # from the tensor's first element


class Bit(NamedTuple):
    place: Place
    offset: int
    is_flipped: bool = False

    def flipped(self) -> Bit:
        return self._replace(is_flipped=not self.is_flipped)


@dataclass(frozen=True, eq=False)
class Word:
    """Each bit of the element, lowest first, is a stored bit, or else 0 or 1."""

    bits: tuple[Bit | int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Table:
    """The element for each setting of some stored bits. With no bits it is a constant."""

    bits: tuple[Bit, ...]
    values: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype


@dataclass(frozen=True, eq=False)
class Known:
    """An integer that depends on no data, such as an element of `arange`."""

    index: Index
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Formula:
    """An op that is kept for the kernel to compute. It becomes an `Apply` of the recipe."""

    op: str
    args: tuple[Value, ...]
    dtype: torch.dtype


Value = Word | Table | Known | Formula
Cases = list[tuple[Region, Value]]  # an element's value in each of some regions


def constant(number: float, dtype: torch.dtype) -> Table:
    wide = torch.tensor([number], dtype=torch.float64 if isinstance(number, float) else torch.int64)
    return Table((), wide.to(dtype))


def number_of(value: Value) -> Any:
    """The number that it always is, or None."""
    return value.values.item() if isinstance(value, Table) and not value.bits else None


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def raw(values: Tensor) -> Tensor:
    """The same bits as integers, which PyTorch can index and compare whatever the dtype was."""
    return values.contiguous().view(SIGNED[values.itemsize])


def as_table(value: Value) -> Table | None:
    if not isinstance(value, Word):
        return value if isinstance(value, Table) else None
    bits = tuple(dict.fromkeys(Bit(*b[:2]) for b in value.bits if isinstance(b, Bit)))
    if len(bits) > TABLE_BITS:
        return None
    settings = np.arange(2 ** len(bits), dtype=np.uint64)
    words = np.zeros_like(settings)
    for at, bit in enumerate(value.bits):
        if isinstance(bit, Bit):
            words |= (settings >> bits.index(Bit(*bit[:2])) & 1 ^ bit.is_flipped) << at
        else:
            words |= np.uint64(bit << at)
    integers = torch.from_numpy(words.view(np.int64)).to(SIGNED[value.dtype.itemsize])
    return Table(bits, integers.view(value.dtype))


def as_word(value: Value) -> Word | None:
    if not isinstance(value, Table):
        return value if isinstance(value, Word) else None
    settings, words = np.arange(len(value.values)), raw(value.values).long().numpy()
    options: dict[bytes, Bit | int] = {(settings * 0 + b).tobytes(): b for b in (0, 1)}
    for at, bit in enumerate(value.bits):
        column = settings >> at & 1
        options |= {column.tobytes(): bit, (1 - column).tobytes(): bit.flipped()}
    bits = [options.get((words >> at & 1).tobytes()) for at in range(8 * value.dtype.itemsize)]
    return None if None in bits else Word(tuple(bits), value.dtype)  # type: ignore[arg-type]


def joint_bits(tables: Sequence[Table], region: Region) -> tuple[Bit, ...] | None:
    """The bits of one table for them all. A weight's own bits are kept apart from its scale's."""
    bits = tuple(dict.fromkeys(bit for table in tables for bit in table.bits))
    if len(bits) > TABLE_BITS:
        return None
    places = {bit.place for bit in bits}
    if len(places) == 1:
        return tuple(sorted(bits, key=lambda bit: bit.offset))
    return bits if len({_pace(place, region) for place in places}) <= 1 else None


def _pace(place: Place, region: Region) -> tuple[object, ...]:
    """How often it changes along each axis."""
    changes = (np.count_nonzero(np.diff(each)) for each in place.bits.within(region))
    return *changes, *place.bits.terms


def spread(table: Table, bits: Sequence[Bit]) -> Tensor:
    """Its values for each setting of `bits`. Any of its own that are not among them count as 0."""
    settings = np.arange(2 ** len(bits))
    own = settings * 0
    for at, bit in enumerate(table.bits):
        if bit in bits:
            own |= (settings >> bits.index(bit) & 1) << at
    return raw(table.values)[torch.from_numpy(own)].view(table.dtype)


def pruned(table: Table) -> Table:
    """Without the bits that make no difference."""
    words, settings = raw(table.values).numpy(), np.arange(len(table.values))
    used = [bit for at, bit in enumerate(table.bits) if (words != words[settings ^ 1 << at]).any()]
    return Table(tuple(used), spread(table, used))
