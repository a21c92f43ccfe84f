"""`_scaled_mm` with a scale for each 128 of K, as in DeepSeek's models. ROCm has no such op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from inductor_rocm.compat import ir
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.gemm import launches
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.operands import GemmOperands
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.launching import Blank
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.launch import Launch, TritonTemplate
from inductor_rocm.tuning.operands import randomise
from inductor_rocm.tuning.problem import Tensors, Where
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import serves
from inductor_rocm.tuning.tensors import Dim, Operand, Tensor, operand_of
from inductor_rocm.tuning.vendor.prober import Prober

BLOCK = 128
_NAMES = ("blocks_a", "blocks_b")
_MOST_SUMS = 64  # for each lane; a step's own sums take as many registers again


@dataclass(frozen=True, kw_only=True)
class BlockScaledProblem(GemmProblem):
    blocks_a: Operand  # M / span x K / BLOCK
    blocks_b: Operand  # K / BLOCK x N / span
    spans: tuple[int, int]  # the rows of A, and the columns of B, that share a scale

    def weight_names(self, number: str = "") -> list[str]:
        return ["b", *_NAMES]

    def own_tensors(self) -> dict[str, Tensor]:
        sizes = zip((self.m, self.n, self.k), (*self.spans, BLOCK), strict=True)
        m, n, k = (Dim(-(-size.value // span), size.divisor and 1) for size, span in sizes)
        return super().own_tensors() | {
            "blocks_a": Tensor((m, k), self.blocks_a.strides, "fp32", self.blocks_a.aligned),
            "blocks_b": Tensor((k, n), self.blocks_b.strides, "fp32", self.blocks_b.aligned),
        }

    def sampled_rows(self, tensors: Tensors, where: Where) -> torch.Tensor:
        rows, scales = super().sampled_rows(tensors, where), tensors["blocks_a"]
        scales = verify.gather(scales, [where[0] // self.spans[0], None])
        return rows * scales.repeat_interleave(BLOCK, 1)[:, : rows.shape[1]]

    def sampled_weights(self, tensors: Tensors, number: str, where: Where) -> torch.Tensor:
        columns, scales = super().sampled_weights(tensors, number, where), tensors["blocks_b"]
        scales = verify.gather(scales, [None, where[1] // self.spans[1]])
        return columns * scales.repeat_interleave(BLOCK, 0)[: len(columns)]

    def _inputs(self) -> dict[str, str]:
        described = zip(_NAMES, (self.blocks_a, self.blocks_b), self.spans, strict=True)
        return super()._inputs() | {name: f"{operand}/{span}" for name, operand, span in described}


@dataclass(frozen=True, kw_only=True)
class BlockScaledMatmul(Matmul):
    blocks: Sequence[ir.Node]
    spans: tuple[int, int]

    @property
    def is_scaled(self) -> bool:
        return True

    def in_memory(self) -> BlockScaledMatmul:
        return replace(super().in_memory(), blocks=[*map(ir.in_memory, self.blocks)])  # type: ignore[call-arg, return-value]

    def tensors(self, number: str = "") -> dict[str, ir.Node | Blank]:
        return super().tensors() | dict(zip(_NAMES, self.blocks, strict=True))

    def problem(self) -> BlockScaledProblem:
        plain = super().problem()
        settings = {field.name: getattr(plain, field.name) for field in fields(plain)}
        settings |= dict(zip(_NAMES, map(operand_of, self.blocks), strict=True))
        return BlockScaledProblem(**settings, spans=self.spans)


def with_block_scales(matmul: Matmul, scale_a: ir.Node, scale_b: ir.Node) -> Matmul | None:
    """Return None unless the scales are fp32, and have the sizes that such blocks give."""
    (m, k), n = matmul.a.get_size(), matmul.size[1]
    depth, spans = ir.ceiling_quotient(k, BLOCK), []
    for scale, length, order in ((scale_a, m, 1), (scale_b, n, -1)):
        size, is_fp32 = scale.get_size()[::order], scale.get_dtype() == torch.float32
        sizes = {span: [ir.ceiling_quotient(length, span), depth] for span in (1, BLOCK)}
        spans += [span for span in sizes if is_fp32 and ir.guard_same_size(size, sizes[span])][:1]
    if len(spans) != 2:
        return None
    settings = {field.name: getattr(matmul, field.name) for field in fields(matmul)}
    return BlockScaledMatmul(**settings, blocks=[scale_a, scale_b], spans=(spans[0], spans[1]))


class _Operands(GemmOperands):
    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        if name in _NAMES:
            size = self.problem.k.value**-0.25  # the outputs get about unit variance
            randomise(memory, size, 2 * size, generator)
        super().fill(name, memory, generator)

    def library(self, name: str | None = None) -> None:
        a, b, out = (self.tensors[name] for name in ("a", "b", "out"))
        bias = self.tensors["bias"][0] if self.problem.bias else None
        scales = (self.tensors[name] for name in _NAMES)
        torch.ops.aten._scaled_mm(a, b, *scales, bias, None, out.dtype, out=out)

    def differs_from_library(self, name: str | None) -> str | None:
        return None  # it takes no slice of a matrix


@serves(BlockScaledProblem)
class BlockScaledTask(GemmTask):
    problem: BlockScaledProblem
    operands_type = _Operands

    def triton_configs(self) -> Sequence[GemmConfig]:
        lanes = _MOST_SUMS * self.target.chip.wave_size
        ranked = (c for c in super().triton_configs() if c.block_m > 1 and BLOCK % c.block_k == 0)
        return sorted(ranked, key=lambda c: math.prod((c.block_m, c.block_n)) > lanes * c.num_warps)

    def launches(self, config: GemmConfig) -> Sequence[Launch]:
        template = TritonTemplate(launches.NAME, self.sources()[0], launches.grid)
        matmul: Any
        matmul, *rest = launches.triton_launches(self.problem, config, self.target.chip, template)
        spans = dict(zip(("SPAN_A", "SPAN_B"), self.problem.spans, strict=True))
        return [replace(matmul, constants=matmul.constants | spans), *rest]

    def sources(self) -> list[str]:
        return [launches.source(self.problem, "block_scaled")]

    def rivals(self, prober: Prober) -> Rivals:
        return super().rivals(prober) if self.target.chip.backend == "cuda" else Rivals()

    def check_bytes(self) -> tuple[int, int]:
        return 0, 0
