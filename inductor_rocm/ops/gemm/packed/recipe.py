"""A dequantisation as plain data: the expression that gives weight (k, n) from stored bits.

It keeps the dtypes and the order of the model's own ops, so it gives the model's weights exactly.
The kernels, the tuner's inputs and its reference are all made from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from inductor_rocm.ops.gemm.packed.layouts import (
    Integers,
    Layout,
    fit,
    locate,
    remainders,
    run_length,
)

T = TypeVar("T")

_LEAST_BLOCK = 4  # weights; what fewer of them share is treated as each weight's own

E2M1 = torch.float4_e2m1fn_x2  # here it stands for one 4-bit float


@dataclass(frozen=True)
class Position:
    """An integer that depends only on k and n."""

    offset: int
    k: Layout = ()
    n: Layout = ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64


@dataclass(frozen=True)
class Field:
    """Neighbouring bits of a stored tensor. They lie within one byte, or are whole bytes."""

    tensor: int  # its number in the recipe
    width: int
    position: Position  # in bits
    moves: tuple[tuple[Expr, int], ...] = ()  # each index that was read from memory, and its bytes


@dataclass(frozen=True)
class Code:
    """The integer whose bits are those of `fields`, lowest first, xor `flipped`."""

    fields: tuple[Field, ...]
    flipped: int = 0

    @property
    def width(self) -> int:
        return sum(field.width for field in self.fields)

    @property
    def dtype(self) -> torch.dtype:
        return torch.int32 if self.width <= 32 else torch.int64


@dataclass(frozen=True)
class Constant:
    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    """An op of `reference.OPS`. Arithmetic has operands of its own dtype, or constants."""

    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype


Expr = Position | Code | Constant | Apply


class Stored(NamedTuple):
    """A tensor that the recipe reads, taken as one run of memory."""

    dtype: torch.dtype
    length: int
    table: bytes = (
        b""  # its contents, if they are constants and so come from no tensor of the model
    )

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def constants(self, device: torch.device) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.table), dtype=self.dtype).to(device)


@dataclass(frozen=True)
class Recipe:
    k: int
    n: int
    weight: Expr
    tensors: tuple[Stored, ...]

    @property
    def codes(self) -> list[Code]:
        return list(dict.fromkeys(e for e in parts(self.weight) if isinstance(e, Code)))

    @property
    def own_fields(self) -> list[Field]:
        """The fields that belong to one weight alone, widest first. Scales are not among them."""
        fields = [field for code in self.codes for field in code.fields if not field.moves]
        own = [field for field in fields if self.is_own(field.position)]
        if not own and fields and not self.is_shared(self.weight):  # words, with shifts in memory
            own = [max(fields, key=lambda f: f.width / math.prod(self.block(f.position)))]
        return sorted(own, key=lambda field: -field.width)

    @property
    def runs_along_k(self) -> bool:
        """Whether 16 bytes of memory hold the weights of one column, rather than of several."""
        position = self.own_fields[0].position
        step_n = min((abs(digit.stride) for digit in position.n), default=math.inf)
        return step_n >= min(128, self.k)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def with_tables(self, given: Iterable[T], make: Callable[[Stored], T]) -> list[T]:
        """Something for each of its tensors: `given` has those of the model, and no tables."""
        rest = iter(given)
        return [make(stored) if stored.table else next(rest) for stored in self.tensors]

    def narrowed(self, n: int) -> Recipe:
        """For the first `n` columns, with each tensor cut to what those need."""
        narrow, lengths = replace(self, n=n), [0] * len(self.tensors)
        for field in (field for code in self.codes for field in code.fields):
            stored = self.tensors[field.tensor]
            end = -(
                -(narrow.extremes(field.position)[1] + field.width) // (8 * stored.dtype.itemsize)
            )
            lengths[field.tensor] = max(
                lengths[field.tensor], stored.length if field.moves else end
            )
        tensors = (
            x._replace(length=length) for x, length in zip(self.tensors, lengths, strict=True)
        )
        return replace(narrow, tensors=tuple(tensors))

    def with_columns(self, columns: range) -> Recipe | None:
        """For some of its columns. None if their bits lie in no pattern that a layout can have."""
        try:
            return replace(self, n=len(columns), weight=_at_columns(self.weight, np.array(columns)))
        except LookupError:
            return None

    def block(self, position: Position) -> tuple[int, int]:
        """The lengths along k and n of a block of weights that share a position."""
        return run_length(position.k, self.k), run_length(position.n, self.n)

    def is_own(self, position: Position) -> bool:
        return math.prod(self.block(position)) < _LEAST_BLOCK

    def is_shared(self, expr: Expr) -> bool:
        """Whether it is the same for a block of weights, as a scale is."""
        every = {*positions(expr)}
        indexing = {position for index in indices_in(expr) for position in positions(index)}
        blocks = [self.block(position) for position in every - indexing]  # indices often repeat
        is_one_block = math.prod(map(min, zip(*blocks, strict=True))) >= _LEAST_BLOCK or not blocks
        return is_one_block and not any(map(self.is_own, every))

    def remainders(self, position: Position, modulus: int) -> set[int]:
        down = remainders(position.k, self.k, modulus)
        across = remainders(position.n, self.n, modulus)
        return {(position.offset + i + j) % modulus for i in down for j in across}

    def extremes(self, position: Position) -> tuple[int, int]:
        down, across = locate(position.k, np.arange(self.k)), locate(position.n, np.arange(self.n))
        low, high = (int(pick(down) + pick(across)) for pick in (np.min, np.max))
        return position.offset + low, position.offset + high


def _at_columns(expr: Any, columns: Integers) -> Any:
    match expr:
        case Position(offset, down, across):
            places = locate(across, columns)
            if (layout := fit(places)) is None:
                raise LookupError
            return Position(offset + int(places[0]), down, layout)
        case Field(tensor, width, position, moves):
            moves = tuple((_at_columns(index, columns), step) for index, step in moves)
            return Field(tensor, width, _at_columns(position, columns), moves)
        case Code(fields):
            return replace(expr, fields=tuple(_at_columns(each, columns) for each in fields))
        case Apply(_, args):
            return replace(expr, args=tuple(_at_columns(each, columns) for each in args))
    return expr


def parts(expr: Expr) -> Iterator[Expr]:
    """The expression and all that it is made of, with the indices of its fields."""
    yield expr
    if isinstance(expr, Apply):
        for argument in expr.args:
            yield from parts(argument)
    elif isinstance(expr, Code):
        for field in expr.fields:
            for index, _ in field.moves:
                yield from parts(index)


def indices_in(expr: Expr) -> list[Apply]:
    """Those that are read from memory, and so must be checked."""
    return [*dict.fromkeys(x for x in parts(expr) if isinstance(x, Apply) and x.op == "index")]


def positions(expr: Expr) -> Iterator[Position]:
    for part in parts(expr):
        if isinstance(part, Code):
            yield from (field.position for field in part.fields)
        elif isinstance(part, Position):
            yield part
