"""A matrix product as the tuner sees it: sizes, strides and dtype, with no tensors and no graph."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.compat import ir, triton_build
from inductor_rocm.heuristics import GemmConfig, rank_gemm
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm import best_seconds
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target

# No kernel's loads are wider than 16 bytes, and no tile is longer than 256.
ALIGNMENT_BYTES = 16
DIVISORS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
INPUTS = ("a", "b", "scale_a", "scale_b", "bias")

_EIGHT_BIT_OPS = {"int8": "int_mm", "fp8": "scaled_mm"}
_MAX_GRID_THREADS = 2**32 - 1  # HIP counts each axis of a grid in threads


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


@dataclass(frozen=True, kw_only=True)
class GemmProblem:
    """`a @ b * scale_a * scale_b + bias`, into a contiguous output."""

    dtype: str  # of the arithmetic: a key of ITEM_BYTES
    m: Dim
    n: Dim
    k: Dim
    a: Operand
    b: Operand
    batch: Dim | None = None
    scale_a: Operand | None = None  # these three are broadcast to the output's shape
    scale_b: Operand | None = None
    bias: Operand | None = None
    out_dtype: str | None = None  # a key of STORAGE, where it is not the problem's own type
    fast_sums: bool = False  # fp8 products may be summed in fewer bits than fp32 has
    siblings: tuple[GemmProblem, ...] = ()  # more products of the same `a`, for the same launch

    @property
    def op(self) -> str:
        if self.dtype in _EIGHT_BIT_OPS:
            return _EIGHT_BIT_OPS[self.dtype]
        if self.batch is None:
            return "mm" if self.bias is None else "addmm"
        return "bmm" if self.bias is None else "baddbmm"

    @property
    def routable(self) -> bool:
        """Whether PyTorch lets us choose the library that computes it."""
        return self.out_dtype is None

    @property
    def layout(self) -> str:
        return _order(self.a, "r") + _order(self.b, "c")

    @property
    def fp8_family(self) -> str:
        return STORAGE[self.a.dtype].fp8_family if self.a.dtype else ""

    @property
    def has_int8_weights(self) -> bool:
        return self.b.dtype == "int8"

    @property
    def batch_count(self) -> int:
        return self.batch.value if self.batch else 1

    @property
    def columns(self) -> int:
        return sum(part.n.value for part in self.parts())

    @property
    def flops(self) -> int:
        return 2 * self.batch_count * self.m.value * self.columns * self.k.value

    @property
    def output_bytes(self) -> int:
        return sum(part.tensors()["out"].dense_bytes for part in self.parts())

    def parts(self) -> tuple[GemmProblem, ...]:
        """The products that one launch computes, each as a problem by itself."""
        return (replace(self, siblings=()), *self.siblings) if self.siblings else (self,)

    def arithmetic(self, chip: Chip) -> str:
        """The type that `chip` multiplies in. Every fp8 value, of either family, is an fp16 one."""
        if self.dtype == "fp8":
            # Triton 3.6 fails to build a WMMA of e4m3 and e5m2.
            mixes = chip.matrix_unit != "wmma" or triton_release(triton_build.version()) >= (3, 8)
            if self.fp8_family != chip.fp8_family or (self.a.dtype != self.b.dtype and not mixes):
                return "fp16"
        return chip.arithmetic(self.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors of the first product, by name, with the output last."""
        batch = (self.batch,) if self.batch else ()
        out_shape = (*batch, self.m, self.n)
        shapes = {"a": (*batch, self.m, self.k), "b": (*batch, self.k, self.n)}
        operands = self._inputs() | {
            "out": Operand(contiguous_strides(out_shape), dtype=self.out_dtype)
        }
        own = "fp32" if self.dtype == "tf32" else self.dtype
        return {
            name: Tensor(shapes.get(name, out_shape), each.strides, each.dtype or own, each.aligned)
            for name, each in operands.items()
        }

    def all_tensors(self) -> dict[str, Tensor]:
        """Those, and the siblings' own, whose names are numbered from 1."""
        tensors = self.tensors()
        for number, sibling in enumerate(self.siblings, start=1):
            tensors |= {f"{n}{number}": t for n, t in sibling.tensors().items() if n != "a"}
        return tensors

    def partial_sums(self, split_k: int) -> list[Tensor]:
        """What a launch that splits K writes in place of each output."""
        shapes = [(Dim(split_k), *part.tensors()["out"].shape) for part in self.parts()]
        dtype = "int32" if self.dtype == "int8" else "fp32"
        return [Tensor(shape, contiguous_strides(shape), dtype) for shape in shapes]

    def ranked(self, target: Target) -> list[GemmConfig]:
        """The configs that can serve it on `target`, best first."""
        ranked = rank_gemm(target, **self._description(target))
        if not ir.passes_kpack():
            ranked = list(dict.fromkeys(replace(c, kpack=1) if c.kpack > 1 else c for c in ranked))
        return [config for config in ranked if self.can_launch(config, target.chip)]

    def estimated_seconds(self, target: Target) -> float:
        return best_seconds(target, **self._description(target))

    def _description(self, target: Target) -> dict[str, Any]:
        return {
            "m": self.m.value,
            "n": self.columns,
            "k": self.k.value,
            "batch": self.batch_count,
            "dtype": self.arithmetic(target.chip),
            "layout": self.layout,
            "weights": "int8" if self.has_int8_weights else None,
            "triton": triton_build.version(),
        }

    def can_launch(self, config: GemmConfig, chip: Chip) -> bool:
        # An output that was traced small may grow, and its partial sums would be many times larger.
        if config.split_k > 1 and any(d and d.dynamic for d in (self.batch, self.m, self.n)):
            return False
        tiles = -(-self.m.value // config.block_m) * -(-self.columns // config.block_n)
        return tiles * config.split_k * config.num_warps * chip.wave_size <= _MAX_GRID_THREADS

    def _inputs(self) -> dict[str, Operand]:
        return {name: operand for name in INPUTS if (operand := getattr(self, name))}

    def __str__(self) -> str:
        shape = "x".join(str(dim) for dim in (self.batch, self.m, self.n, self.k) if dim)
        words = [self.op, self.dtype, shape]
        words += [f"{name}={operand}" for name, operand in self._inputs().items()]
        words += [f"out={self.out_dtype}"] * bool(self.out_dtype) + ["fast"] * self.fast_sums
        for sibling in self.siblings:
            own = (f"{name}={each}" for name, each in sibling._inputs().items() if name != "a")
            words += ["|", str(sibling.n), *own]
        return " ".join(words)


def _order(operand: Operand, along_k: str) -> str:
    """ "r" if neighbours in a row are the nearest in memory, and "c" if those in a column are."""
    down, across = (stride.value for stride in operand.strides[-2:])
    if not (down and across):  # a vector
        return along_k
    return "r" if across <= down else "c"


def operand_strides(shape: Iterable[Dim], strides: Iterable[Dim]) -> tuple[Dim, ...]:
    """The stride of an axis of length 1 is arbitrary, and must not make two problems of one."""
    axes = zip(shape, strides, strict=True)
    return tuple(Dim(0) if size == Dim(1) else stride for size, stride in axes)


def contiguous_strides(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))


def _product(dims: tuple[Dim, ...]) -> Dim:
    value = math.prod(dim.value for dim in dims)
    if not any(dim.dynamic for dim in dims):
        return Dim(value)
    return Dim(value, math.gcd(math.prod(dim.divisor or dim.value for dim in dims), DIVISORS[0]))
