"""Write packed weights out as numbers, for a library to multiply by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.template import HipTemplate
from inductor_rocm.compat import settings
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.hip import CHUNK, HipGemmConfig
from inductor_rocm.ops.gemm.packed import hip_decoder, launches, reference, sampling
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.units import Unit, find_unit
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.launch import (
    Arithmetic,
    HipLaunch,
    Launch,
    TritonLaunch,
    TritonTemplate,
    ceiling_quotient,
)
from inductor_rocm.tuning.operands import Operands
from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where
from inductor_rocm.tuning.task import Shortlist, Task, serves
from inductor_rocm.tuning.tensors import Tensor

NAME = "widen"
_IN_TRITON, _IN_HIP = "gemm/packed/widen", "gemm/packed/widen.hip.jinja"
# The depth and the width of a tile or of a unit, by whether the weights run along K.
_TILES = {True: [(256, 16)], False: [(32, 128)]}
_UNITS = {True: [(16, 1), (8, 1)], False: [(8, 8)]}
_WAVES = 4


@dataclass(frozen=True)
class WideningProblem(Problem):
    """It writes "b"."""

    matmul: PackedProblem  # only its weights count

    def __str__(self) -> str:
        matmul = self.matmul
        return f"widen {matmul.dtype} {matmul.n}x{matmul.k} b={matmul.weights_name}"

    @property
    def outputs(self) -> Sequence[str]:
        return ["b"]

    def tensors(self) -> dict[str, Tensor]:
        matmul, tensors = self.matmul, self.matmul.own_tensors()
        wide = Tensor((matmul.k, matmul.n), matmul.b.strides, tensors["a"].dtype)
        return {name: tensors[name] for name in matmul.weight_names()} | {"b": wide}

    @property
    def flops(self) -> int:
        return self.matmul.k.value * self.matmul.n.value

    @property
    def tolerance(self) -> float:
        return verify.tolerance(self.matmul.dtype, self.matmul.k.value)

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        stored = [tensors[name] for name in self.matmul.weight_names()]
        values = reference.weights(self.matmul.recipe, stored, *where).cpu().double()
        return Expected(values, values.abs().amax().expand_as(values))


class _Operands(Operands[WideningProblem]):
    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        matmul = self.problem.matmul
        number = matmul.weight_names().index(name)
        sampling.fill(matmul.recipe, number, memory[not matmul.aligned[number] :], generator)


@serves(WideningProblem)
class WideningTask(Task[WideningProblem, GemmConfig]):
    operands_type = _Operands

    @property
    def _along_k(self) -> bool:
        return self.problem.matmul.recipe.runs_along_k

    @property
    def shortlist(self) -> Shortlist:
        """HIP's kernel takes far fewer instructions, so Triton's serves only where it cannot."""
        triton, hip = super().shortlist
        return Shortlist(hip or triton, ())

    def triton_configs(self) -> Sequence[GemmConfig]:
        return self._configs(GemmConfig, _TILES)

    def hip_configs(self) -> Sequence[GemmConfig]:
        configs = self._configs(HipGemmConfig, _UNITS) if settings.can_launch_hip() else []
        return [config for config in configs if self._unit(config)]

    def _configs(self, kind: type[GemmConfig], sizes: Mapping[bool, Any]) -> list[GemmConfig]:
        return [
            kind(block_m=1, block_n=width, block_k=depth, num_warps=_WAVES, num_stages=1)
            for depth, width in sizes[self._along_k]
        ]

    def _unit(self, config: GemmConfig) -> Unit | None:
        return find_unit(self.problem.matmul.recipe, config.block_k, config.block_n)

    def sources(self) -> list[str]:
        return [templates.triton_source(_IN_TRITON), templates.text(_IN_HIP), *launches.decoders()]

    def launches(self, config: GemmConfig) -> Sequence[Launch]:
        return [(self._in_hip if isinstance(config, HipGemmConfig) else self._in_triton)(config)]

    def _in_triton(self, config: GemmConfig) -> Launch:
        matmul, tile = self.problem.matmul, (config.block_k, config.block_n)
        pointers, decoder = launches.tile_decoder(matmul, "", tile, self.target.chip)
        generated = f"{{%- set arguments, statements = {pointers!r}, {decoder.weights()!r} -%}}\n"
        sizes = {"DEPTH": matmul.k.value, "COLUMNS": matmul.n.value}
        return TritonLaunch(
            template=TritonTemplate(NAME, generated + templates.triton_source(_IN_TRITON), _tiles),
            config=config,
            constants=sizes | {"BLOCK_K": tile[0], "BLOCK_N": tile[1], "TRANSPOSED": self._along_k},
            arguments=matmul.weight_names(),
            output="b",
            axes=[1, 0] if self._along_k else None,
        )

    def _in_hip(self, config: GemmConfig) -> Launch:
        matmul, unit = self.problem.matmul, self._unit(config)
        assert unit is not None
        threads = config.num_warps * self.target.chip.wave_size
        decoder = hip_decoder.decoder(matmul.recipe, unit, matmul.torch_dtype, matmul.aligned)
        body = templates.parsed(templates.text(_IN_HIP)).render(
            T=cpp_type(matmul.torch_dtype),
            threads=threads,
            along_k=self._along_k,
            decoder=decoder.text(matmul.recipe.n, matmul.weight_names()),
        )
        template = HipTemplate(
            name=NAME,
            config={"block_k": len(unit.depths), "block_n": unit.width},
            threads=threads,
            headers=[*launches.headers(matmul), launches.DECODING],
            max_width=CHUNK if self._along_k else unit.width,
            body=body,
        )
        workgroups = ceiling_quotient(len(unit.starts) * matmul.n.value // unit.width, threads)
        return HipLaunch(
            template=template,
            constants={},
            grid=lambda *_: (workgroups, 1, 1),
            arguments=matmul.weight_names(),
            scalars={},
            output="b",
            axes=[1, 0] if self._along_k else None,
        )


def _tiles(_: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, __: Arithmetic) -> Any:
    return cdiv(meta["DEPTH"], meta["BLOCK_K"]) * cdiv(meta["COLUMNS"], meta["BLOCK_N"]), 1, 1
