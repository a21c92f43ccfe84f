"""A matrix product as the tuner sees it: sizes, strides and dtype, with no tensors and no graph."""

from __future__ import annotations

import math
from dataclasses import dataclass

from inductor_rocm.heuristics import GemmConfig, rank_gemm
from inductor_rocm.heuristics.config import ITEM_BYTES
from inductor_rocm.heuristics.targets import Target

# No kernel's loads are wider than 16 bytes, and no tile is longer than 256.
ALIGNMENT_BYTES = 16
DIVISORS = (256, 128, 64, 32, 16, 8, 4, 2, 1)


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

    def is_multiple_of(self, factor: int) -> bool:
        return (self.divisor or self.value) % factor == 0

    def __str__(self) -> str:
        if self.divisor is None:
            return str(self.value)
        # Values that round up to one power of two read the same, and so share their tuning.
        bucket = 1 << max(self.value - 1, 0).bit_length()
        return f"~{bucket}" + (f"/{self.divisor}" if self.divisor > 1 else "")


@dataclass(frozen=True)
class Operand:
    """How a matrix, or a batch of them, lies in memory."""

    strides: tuple[Dim, ...]
    aligned: bool = True  # to ALIGNMENT_BYTES

    def __str__(self) -> str:
        return ",".join(map(str, self.strides)) + ("" if self.aligned else "+u")


@dataclass(frozen=True, kw_only=True)
class GemmProblem:
    """`a @ b`, plus `bias` if there is one, into a contiguous output."""

    dtype: str  # a key of ITEM_BYTES
    m: Dim
    n: Dim
    k: Dim
    a: Operand
    b: Operand
    bias: Operand | None = None  # broadcast to the output's shape
    batch: Dim | None = None

    @property
    def op(self) -> str:
        if self.batch is None:
            return "mm" if self.bias is None else "addmm"
        return "bmm" if self.bias is None else "baddbmm"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def batch_count(self) -> int:
        return self.batch.value if self.batch else 1

    @property
    def flops(self) -> int:
        return 2 * self.batch_count * self.m.value * self.n.value * self.k.value

    @property
    def output_bytes(self) -> int:
        return self.batch_count * self.m.value * self.n.value * self.item_bytes

    def ranked(self, target: Target) -> list[GemmConfig]:
        m, n, k = self.m.value, self.n.value, self.k.value
        layout = _order(self.a, "r") + _order(self.b, "c")
        return rank_gemm(
            target, m=m, n=n, k=k, dtype=self.dtype, batch=self.batch_count, layout=layout
        )

    def tensors(self) -> dict[str, tuple[tuple[Dim, ...], Operand]]:
        """Return each tensor's shape and layout, in the order of the kernel's arguments."""
        batch = (self.batch,) if self.batch else ()
        out_shape = (*batch, self.m, self.n)
        tensors = {"a": ((*batch, self.m, self.k), self.a), "b": ((*batch, self.k, self.n), self.b)}
        if self.bias:
            tensors["bias"] = out_shape, self.bias
        tensors["out"] = out_shape, Operand(contiguous_strides(out_shape))
        return tensors

    def __str__(self) -> str:
        *inputs, _ = (f"{name}={operand}" for name, (_, operand) in self.tensors().items())
        shape = "x".join(str(dim) for dim in (self.batch, self.m, self.n, self.k) if dim)
        return " ".join([self.op, self.dtype, shape, *inputs])


def _order(operand: Operand, along_k: str) -> str:
    """ "r" if neighbours in a row are the nearest in memory, and "c" if those in a column are."""
    down, across = (stride.value for stride in operand.strides[-2:])
    if not (down and across):  # a vector
        return along_k
    return "r" if across <= down else "c"


def contiguous_strides(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))


def _product(dims: tuple[Dim, ...]) -> Dim:
    value = math.prod(dim.value for dim in dims)
    if not any(dim.dynamic for dim in dims):
        return Dim(value)
    return Dim(value, math.gcd(math.prod(dim.divisor or dim.value for dim in dims), DIVISORS[0]))


def span(shape: tuple[Dim, ...], operand: Operand) -> int:
    """The number of elements from a tensor's first to its last."""
    steps = zip(shape, operand.strides, strict=True)
    return 1 + sum((size.value - 1) * stride.value for size, stride in steps)
