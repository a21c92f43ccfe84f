"""A matrix product as the tuner sees it: sizes, strides and dtype, with no tensors and no graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.offer import MAX_GRID_THREADS, as_inductor_builds
from inductor_rocm.autotune.tensors import Dim, Operand, Tensor, contiguous_strides
from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics import GemmConfig, rank_gemm
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm import best_seconds
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target

INPUTS = ("a", "b", "scale_a", "scale_b", "bias")

_EIGHT_BIT_OPS = {"int8": "int_mm", "fp8": "scaled_mm"}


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
            # Given e4m3 and e5m2, Triton 3.6 builds no WMMA, and an MFMA with the types swapped.
            mixes = chip.backend != "hip" or triton_release(triton_build.version()) >= (3, 8)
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
        ranked = as_inductor_builds(rank_gemm(target, **self._description(target)))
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
        return tiles * config.split_k * config.num_warps * chip.wave_size <= MAX_GRID_THREADS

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
