"""Sizes, strides and dtypes as the tuner sees them, with no data and no graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import ir
from inductor_rocm.support.quantities import power_of_two
from inductor_rocm.tuning.dtypes import STORAGE

# No kernel's loads are wider than 16 bytes, and no tile is longer than 256.
ALIGNMENT_BYTES = 16
DIVISORS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
INT32_MAX = 2**31 - 1
_UNKNOWN_SIZE = 1024  # stands in for a size that depends on data


@dataclass(frozen=True)
class Dim:
    """A size or a stride.

    A dynamic one holds the value that the graph was traced with. The compiler knows only its
    `divisor`, which decides how wide the loads may be, and so how fast the kernel is.
    """

    value: int
    divisor: int | None = None  # None for a constant

    @property
    def dynamic(self) -> bool:
        return self.divisor is not None

    @property
    def rounded_up(self) -> Dim:
        """The next power of two, as a constant."""
        return Dim(power_of_two(self.value))

    def is_multiple_of(self, factor: int) -> bool:
        return (self.divisor or self.value) % factor == 0

    def __str__(self) -> str:
        if self.divisor is None:
            return str(self.value)
        # Values that round up to one power of two read the same, and so share their tuning.
        return f"~{self.rounded_up}" + (f"/{self.divisor}" if self.divisor > 1 else "")


@dataclass(frozen=True)
class Operand:
    """How a tensor lies in memory."""

    strides: tuple[Dim, ...]
    aligned: bool = True  # to ALIGNMENT_BYTES
    dtype: str | None = None  # a key of STORAGE, where it is not the problem's own type

    def __str__(self) -> str:
        notes = ("" if self.aligned else "+u") + (f":{self.dtype}" if self.dtype else "")
        return ",".join(map(str, self.strides)) + notes


@dataclass(frozen=True)
class Tensor:
    """One of the kernel's arguments."""

    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    dtype: str  # a key of STORAGE
    aligned: bool = True

    @classmethod
    def dense(cls, shape: Sequence[Dim], dtype: str, order: Sequence[int] | None = None) -> Tensor:
        """With no gaps. `order` has its axes from the outermost in memory."""
        order = order or range(len(shape))
        stored = tuple(shape[axis] for axis in order)
        return cls(stored, contiguous_strides(stored), dtype).permuted(inverse(order))

    def permuted(self, axes: Sequence[int]) -> Tensor:
        shape, strides = (tuple(dims[axis] for axis in axes) for dims in (self.shape, self.strides))
        return Tensor(shape, strides, self.dtype, self.aligned)

    @property
    def item_bytes(self) -> int:
        return STORAGE[self.dtype].torch.itemsize

    @property
    def dense_bytes(self) -> int:
        return math.prod(size.value for size in self.shape) * self.item_bytes

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size.value - 1) * stride.value for size, stride in steps)


def dim_of(size: ir.Expr) -> Dim:
    """Describe a size or a stride of the graph that is being lowered."""
    if ir.is_constant(size):
        return Dim(ir.hint(size))
    divisor = next(d for d in DIVISORS if d == 1 or ir.is_multiple_of(size, d))
    return Dim(max(ir.hint(size), divisor), divisor)  # an empty example would be nothing to time


def traced_dim(size: int | torch.SymInt) -> Dim:
    """Describe a size or a stride of a fake tensor, before any lowering. It adds no guard."""
    if isinstance(size, int):
        return Dim(size)
    if (constant := size.node.maybe_as_int()) is not None:
        return Dim(constant)
    divisor = next(d for d in DIVISORS if d == 1 or statically_known_true(size % d == 0))
    hint = size.node.hint
    return Dim(max(hint if isinstance(hint, int) else _UNKNOWN_SIZE, divisor), divisor)


def operand_of(node: ir.Node, dtype: str | None = None) -> Operand:
    """Describe a node that is in memory, or traced."""
    strides = operand_strides(map(dim_of, node.get_size()), map(dim_of, node.get_stride()))
    return Operand(strides, ir.is_aligned(node, ALIGNMENT_BYTES), dtype)


def index_bits(tensors: Iterable[Tensor]) -> int:
    return 32 if max(tensor.span for tensor in tensors) <= INT32_MAX else 64


def operand_strides(shape: Iterable[Dim], strides: Iterable[Dim]) -> tuple[Dim, ...]:
    """The stride of an axis of length 1 is arbitrary, and must not make two problems of one."""
    axes = zip(shape, strides, strict=True)
    return tuple(Dim(0) if size == Dim(1) else stride for size, stride in axes)


def contiguous_strides(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(product_of(shape[axis + 1 :]) for axis in range(len(shape)))


def product_of(dims: tuple[Dim, ...]) -> Dim:
    value = math.prod(dim.value for dim in dims)
    if not any(dim.dynamic for dim in dims):
        return Dim(value)
    return Dim(value, math.gcd(math.prod(dim.divisor or dim.value for dim in dims), DIVISORS[0]))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)
