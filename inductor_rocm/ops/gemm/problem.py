"""A matmul as the tuner sees it: sizes, strides and dtype, with no tensors and no graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics import GemmConfig, rank_gemm
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.ranking import best_seconds
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.launch import MAX_GRID_THREADS, Finish, as_inductor_builds
from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where
from inductor_rocm.tuning.tensors import Dim, Operand, Tensor, contiguous_strides

INPUTS = ("a", "b", "scale_a", "scale_b", "bias")

_EIGHT_BIT_OPS = {"int8": "int_mm", "fp8": "scaled_mm"}


@dataclass(frozen=True, kw_only=True)
class GemmProblem(Problem):
    """`alpha * a @ b * scale_a * scale_b + beta * bias`, into a contiguous output."""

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
    siblings: tuple[GemmProblem, ...] = ()  # more matmuls of the same `a`, for the same launch
    gated: bool = False  # whether the one output is made of this matmul and its one sibling
    thin: GemmProblem | None = None  # a matmul with a small K, whose result is added
    # These hardly change the time, so tuning leaves them out.
    alpha: float = 1
    beta: float = 1
    siblings_with_epilogue: tuple[int, ...] = ()  # counted from 1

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
    def is_plain(self) -> bool:
        """Whether a library could compute each output in one call."""
        return not (self.gated or self.thin)

    @property
    def layout(self) -> str:
        return _order(self.a, "r") + _order(self.b, "c")

    @property
    def fp8_family(self) -> str:
        return STORAGE[self.a.dtype].fp8_family if self.a.dtype else ""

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
    def outputs(self) -> Sequence[str]:
        return ["out"] if self.gated else [f"out{number}" for number in self.named_parts()]

    @property
    def tolerance(self) -> float:
        return 0.0 if self.dtype == "int8" else verify.tolerance(self.dtype, self.k.value)

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        if not self.gated:
            return self.matmul_reference(tensors, output.removeprefix("out"), where)
        gate, up = (self.matmul_reference(tensors, number, where) for number in self.named_parts())
        return Expected(F.silu(gate.values) * up.values, 2 * gate.magnitudes * up.magnitudes)

    def matmul_reference(self, tensors: Tensors, number: str, where: Where) -> Expected:
        a = self.sampled_rows(tensors, where)
        b = self.named_parts()[number].sampled_weights(tensors, number, where)
        if thin := self.thin:
            own = {name: tensors[f"thin_{name}"] for name in "ab"}
            a = torch.cat([a, thin.sampled_rows(own, where) * thin.alpha], 1)
            b = torch.cat([b, thin.sampled_weights(own, "", where)])
        finish = self.finish(number)
        small = [verify.gather(tensors[name], where) for name in finish.operands]
        if finish.bias:
            small[-1] *= self.beta

        def compute(a: torch.Tensor, b: torch.Tensor, *small: torch.Tensor) -> torch.Tensor:
            scales, bias = small[: len(finish.scales)], small[len(finish.scales) :]
            return sum(bias, functools.reduce(torch.mul, scales, a @ b))

        return verify.sum_of_products(compute, a * self.alpha, b, *small)

    def sampled_rows(self, tensors: Tensors, where: Where) -> torch.Tensor:
        """The rows of A that some elements of the output need, in float64 on the host."""
        return verify.gather(tensors["a"], [*where[:-1], None])

    def sampled_weights(self, tensors: Tensors, number: str, where: Where) -> torch.Tensor:
        """Likewise, the columns of B."""
        return verify.gather(tensors[f"b{number}"], [*where[:-2], None, where[-1]])

    def weight_names(self, number: str = "") -> list[str]:
        """The tensors that B is read from, if this is the matmul with that number."""
        return [f"b{number}"]

    def widening_seconds(self, target: Target) -> float:
        """What a library loses because the weights must first be written out for it."""
        return 0.0

    def with_columns(self, n: Dim) -> GemmProblem:
        return replace(self, n=n)

    def finish(self, number: str = "") -> Finish:
        """What is applied to the sums of the matmul with that number."""
        scales = [name + number for name in ("scale_a", "scale_b") if getattr(self, name)]
        return Finish(scales, f"bias{number}" if self.bias else None, self.alpha, self.beta)

    def named_parts(self) -> dict[str, GemmProblem]:
        """Its `parts`, by what follows the names of their tensors: "", and then "1" and so on."""
        return {str(number or ""): part for number, part in enumerate(self.parts())}

    def parts(self) -> tuple[GemmProblem, ...]:
        """The matmuls that one launch computes, each as a problem by itself."""
        return (
            (replace(self, siblings=(), gated=False), *self.siblings) if self.siblings else (self,)
        )

    def arithmetic(self, chip: Chip) -> str:
        """The type that `chip` multiplies in. Every fp8 value, of either family, is an fp16 one."""
        if self.dtype == "fp8":
            # Given e4m3 and e5m2, Triton 3.6 builds no WMMA, and an MFMA with the types swapped.
            mixes = chip.backend != "hip" or triton_release(triton_build.version()) >= (3, 8)
            if self.fp8_family != chip.fp8_family or (self.a.dtype != self.b.dtype and not mixes):
                return "fp16"
        return chip.arithmetic(self.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """The siblings' own tensors are numbered from 1."""
        tensors = self.own_tensors()
        if self.thin:
            tensors |= {f"thin_{name}": self.thin.own_tensors()[name] for name in "ab"}
        for number, sibling in enumerate(self.siblings, start=1):
            shared = ("a", "out") if self.gated else ("a",)
            own = sibling.own_tensors().items()
            tensors |= {f"{name}{number}": each for name, each in own if name not in shared}
        return tensors

    def own_tensors(self) -> dict[str, Tensor]:
        batch = (self.batch,) if self.batch else ()
        out_shape = (*batch, self.m, self.n)
        shapes = {"a": (*batch, self.m, self.k), "b": (*batch, self.k, self.n)}
        out = Operand(contiguous_strides(out_shape), dtype=self.out_dtype)
        own = "fp32" if self.dtype == "tf32" else self.dtype
        return {
            name: Tensor(shapes.get(name, out_shape), each.strides, each.dtype or own, each.aligned)
            for name, each in (self._operands() | {"out": out}).items()
        }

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
            "triton": triton_build.version(),
        }

    def can_launch(self, config: GemmConfig, chip: Chip) -> bool:
        # An output that was traced small may grow, and its partial sums would be many times larger.
        if config.split_k > 1 and any(d and d.dynamic for d in (self.batch, self.m, self.n)):
            return False
        if self.thin and (config.split_k > 1 or config.block_m == 1):
            return False
        least_n = 2 if config.block_m == 1 else 2 * MATRIX_SIDE  # each matmul gets half a tile
        if self.gated and (config.split_k > 1 or config.block_n < least_n):
            return False
        tiles = -(-self.m.value // config.block_m) * -(-self.columns // config.block_n)
        return tiles * config.split_k * config.num_warps * chip.wave_size <= MAX_GRID_THREADS

    def _operands(self) -> dict[str, Operand]:
        return {name: operand for name in INPUTS if (operand := getattr(self, name))}

    def _inputs(self) -> dict[str, str]:
        return {name: str(operand) for name, operand in self._operands().items()}

    def __str__(self) -> str:
        shape = "x".join(str(dim) for dim in (self.batch, self.m, self.n, self.k) if dim)
        words = [self.op, self.dtype, shape]
        words += [f"{name}={operand}" for name, operand in self._inputs().items()]
        words += [f"out={self.out_dtype}"] * bool(self.out_dtype) + ["fast"] * self.fast_sums
        for sibling in self.siblings:
            own = (f"{name}={each}" for name, each in sibling._inputs().items() if name != "a")
            words += ["gates" if self.gated else "|", str(sibling.n), *own]
        if self.thin:
            words += ["plus", str(self.thin.k), f"a={self.thin.a}", f"b={self.thin.b}"]
            words += ["scaled"] * (self.thin.alpha != 1)
        return " ".join(words)


def _order(operand: Operand, along_k: str) -> str:
    """ "r" if neighbours in a row are the nearest in memory, and "c" if those in a column are."""
    down, across = (stride.value for stride in operand.strides[-2:])
    if not (down and across):  # a vector
        return along_k
    return "r" if across <= down else "c"
