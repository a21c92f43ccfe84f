"""A projection, as the tuner sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import torch

from inductor_rocm.codegen.fuser.staging import Staging
from inductor_rocm.codegen.template import Pairing
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.tuning.problem import Expected, Tensors, Where
from inductor_rocm.tuning.tensors import Dim, Tensor


@dataclass(frozen=True, kw_only=True)
class ProjectionProblem(PackedProblem):
    """Siblings whose results lie side by side in one output. All its sizes are static.

    In the tuner, `usual_norm` stands in for the model's norm, and `a` has all of its inputs.
    """

    normalises: bool = False
    granule: int = 0  # a tile's columns must divide it
    pairing: Pairing = field(
        default_factory=Pairing
    )  # hardly changes the time, so tuning leaves it out

    @classmethod
    def of_siblings(cls, first: PackedProblem, *rest: PackedProblem) -> ProjectionProblem:
        settings = {each.name: getattr(first, each.name) for each in fields(first)}
        return replace(cls(**settings), siblings=rest)

    @property
    def staging(self) -> Staging | None:
        return Staging("a", self.m.value, self.k.value) if self.normalises else None

    @property
    def staged_bytes(self) -> int:
        staging = self.staging
        return staging.rows * staging.pitch * self.torch_dtype.itemsize if staging else 0

    @property
    def outputs(self) -> Sequence[str]:
        return ["out"]

    def tensors(self) -> dict[str, Tensor]:
        inputs = {name: x for name, x in super().tensors().items() if not name.startswith("out")}
        dtype = inputs["a"].dtype
        if self.normalises:
            inputs["a"] = Tensor.dense([Dim(2 * self.m.value + 1), self.k], dtype)
        return inputs | {"out": Tensor.dense([self.m, Dim(self.columns)], dtype)}

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        rows, columns = where
        values, magnitudes = torch.empty(2, len(rows), len(columns), dtype=torch.float64)
        for number, part in self.named_parts().items():
            if (own := (columns >= 0) & (columns < part.n.value)).any():
                found = self.matmul_reference(tensors, number, [rows, columns[own]])
                values[:, own], magnitudes[:, own] = found
            columns = columns - part.n.value
        return Expected(values, magnitudes)

    def sampled_rows(self, tensors: Tensors, where: Where) -> torch.Tensor:
        if not self.normalises:
            return super().sampled_rows(tensors, where)
        rows, residuals, weight = tensors["a"].cpu().double().split(self.m.value)
        sums = (rows + residuals)[where[0]]
        return (sums * sums.square().mean(-1, True).rsqrt() * weight).to(self.torch_dtype).double()

    def __str__(self) -> str:
        words = ["projection", *["norm"] * self.normalises, super().__str__()]
        return " ".join(words + [f"tiles divide {self.granule}"] * bool(self.granule))
