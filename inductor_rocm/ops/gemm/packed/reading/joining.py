"""Make one value or index out of what a walk found for several elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from inductor_rocm.ops.gemm.packed.reading import values
from inductor_rocm.ops.gemm.packed.reading.closed_forms import cast
from inductor_rocm.ops.gemm.packed.reading.indices import (
    MOST_CASES,
    Index,
    Region,
    Term,
    Unreadable,
)
from inductor_rocm.ops.gemm.packed.reading.values import (
    Bit,
    Formula,
    Known,
    Table,
    Value,
    Word,
    constant,
)


def together(
    region: Region, operands: Sequence[Sequence[tuple[Region, Any]]]
) -> list[tuple[Region, list[Any]]]:
    """Each region in which every operand has one value, with those values."""
    found: list[tuple[Region, list[Any]]] = [(region, [])]
    for cases in operands:
        found = [
            (both, [*earlier, value])
            for part, earlier in found
            for own, value in cases
            if (both := part.overlap(own))
        ]
        if len(found) > MOST_CASES:
            raise Unreadable("its elements are computed in too many different ways")
    return found


def as_index(value: Value, region: Region, length: int) -> Index:
    """A negative index counts from the end. The kernel checks one that may be out of range."""
    if isinstance(value, Known):
        axis, places = value.index.along_one_axis(region)
        if ((places < -length) | (places >= length)).any():
            raise Unreadable("it has an index that is out of range")
        return Index(**{axis: places % length})  # type: ignore[arg-type]
    table = values.as_table(value)
    if table and bool(((table.values >= -length) & (table.values < length)).all()):
        value = Table(table.bits, table.values.long() % length)
        if not table.bits:
            return Index() + values.number_of(value)
    else:
        value = Formula(
            "index", (cast(value, torch.int64), constant(length, torch.int64)), torch.int64
        )
    return Index(terms={Term(value, length): 1})


def bits_of(value: Value) -> tuple[Bit | int, ...]:
    if word := values.as_word(value):
        return word.bits
    raise Unreadable("it views the result of arithmetic as a dtype of another size")


def joined(pieces: Sequence[Value], dtype: torch.dtype) -> Value:
    first, *rest = pieces
    if isinstance(first, Table) and not rest:
        return Table(first.bits, first.values.view(dtype))
    return Word(sum(map(bits_of, pieces), ()), dtype)
