"""A matmul in the graph that is being lowered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_rocm.compat import ir, settings
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.problem import INPUTS, GemmProblem
from inductor_rocm.ops.launching import Blank
from inductor_rocm.tuning.dtypes import FLOATS, NAMES, STORAGE
from inductor_rocm.tuning.tensors import dim_of, operand_of


@dataclass(frozen=True)
class Matmul:
    """`alpha * (a @ b) * scale_a * scale_b + beta * bias`. Scales and bias broadcast."""

    a: ir.Node
    b: ir.Node
    out_dtype: torch.dtype
    scale_a: ir.Node | None = None
    scale_b: ir.Node | None = None
    bias: ir.Node | None = None
    alpha: Any = 1
    beta: Any = 1
    fast_sums: bool = False

    @property
    def size(self) -> list[ir.Expr]:
        return [*self.a.get_size()[:-1], self.b.get_size()[-1]]

    @property
    def inputs(self) -> dict[str, ir.Node]:
        return {name: node for name in INPUTS if (node := getattr(self, name)) is not None}

    @property
    def is_scaled(self) -> bool:
        return self.scale_a is not None

    @property
    def weights(self) -> Sequence[ir.Node]:
        """The tensors that `b` is read from."""
        return [self.b]

    @property
    def epilogue_inputs(self) -> dict[str, ir.Node]:
        return {name: node for name, node in self.inputs.items() if name not in ("a", "b")}

    @property
    def multiplies_nothing(self) -> bool:
        return self.alpha == 0 or any(map(ir.is_zero, [*self.size, self.a.get_size()[-1]]))

    @property
    def is_outer_product(self) -> bool:
        """Whether nothing is summed, as where transformers multiplies positions by frequencies."""
        is_plain = type(self) is Matmul and NAMES[self.a.get_dtype()] in FLOATS
        return is_plain and self.bias is None and ir.same_size(self.a.get_size()[-1:], [1])

    def outer_product(self) -> ir.Node:
        """Elementwise, so that it takes no launch of its own."""
        product = ir.scaled(ir.converted(self.a, torch.float32), self.b, torch.float32)
        return ir.scaled(product, self.alpha, self.out_dtype)

    def in_memory(self) -> Matmul:
        return replace(self, **{name: ir.in_memory(node) for name, node in self.inputs.items()})

    def broadcast(self) -> Matmul:
        """With the scales and the bias at the output's size."""
        small = self.epilogue_inputs.items()
        return replace(self, **{name: ir.broadcast(node, self.size) for name, node in small})

    def bias_term(self) -> ir.Node:
        if self.bias is None:
            return ir.zeros(self.size, self.out_dtype, self.a.get_device())
        return ir.scaled(self.broadcast().bias, self.beta, self.out_dtype)

    def beyond_template(self, chip: Chip) -> str | None:
        """Say why the GEMM template cannot compute it, if that is so."""
        if len({node.get_device() for node in self.inputs.values()}) > 1:
            return "the operands are on different devices"
        for dtype in [*(node.get_dtype() for node in self.inputs.values()), self.out_dtype]:
            if dtype not in NAMES:
                return f"the GEMM template does not take {dtype}"
        a, b, out = (NAMES[t] for t in (self.a.get_dtype(), self.b.get_dtype(), self.out_dtype))
        if family := STORAGE[a].fp8_family:
            if chip.backend != "hip" and family != chip.fp8_family:
                return f"Triton does not build {a} matmuls for {chip.arch}"
            fits = STORAGE[b].fp8_family == family and self.is_scaled and out in FLOATS
        else:
            fits = (a, b, out) == ("int8", "int8", "int32") or (a in FLOATS and b == a)
        if not fits:
            return f"the GEMM template does not multiply {a} and {b} into {out}"
        if not all(isinstance(factor, int | float) for factor in (self.alpha, self.beta)):
            return "alpha or beta is not a constant"
        return None

    def tensors(self, number: str = "") -> dict[str, ir.Node | Blank]:
        """Its tensors, named as the problem names those of the matmul with that number."""
        inputs = self.broadcast().inputs | {"out": Blank(self.size, self.out_dtype)}
        return {name if name == "a" else name + number: each for name, each in inputs.items()}

    def problem(self) -> GemmProblem:
        """Describe it to the tuner. Its operands must be in memory, or traced."""
        *batch, m, k = map(dim_of, self.a.get_size())
        stored = NAMES[self.a.get_dtype()]
        own = "fp8" if STORAGE[stored].fp8_family else stored
        operands = {
            name: operand_of(node, _unless(own, node.get_dtype()))
            for name, node in self.broadcast().inputs.items()
        }
        return GemmProblem(
            dtype=settings.matmul_arithmetic(own),
            batch=batch[0] if batch else None,
            m=m,
            n=dim_of(self.b.get_size()[-1]),
            k=k,
            out_dtype=_unless(own, self.out_dtype),
            fast_sums=self.fast_sums,
            **operands,  # type: ignore[arg-type]
        )


def _unless(own: str, dtype: torch.dtype) -> str | None:
    return None if NAMES[dtype] == own else NAMES[dtype]
