"""The launches that multiply by packed weights, or write them out for a library."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.template import HipTemplate
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.hip import CHUNK, HipGemmConfig
from inductor_rocm.heuristics.gemm.packed import Lanes, StreamConfig
from inductor_rocm.ops.gemm import hip_launches, launches
from inductor_rocm.ops.gemm.packed import hip_decoder, sharing
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.recipe import indices_in
from inductor_rocm.ops.gemm.packed.triton_decoder import TileDecoder
from inductor_rocm.ops.gemm.packed.units import Unit, find_unit, streamed_unit
from inductor_rocm.tuning.launch import (
    HipLaunch,
    Launch,
    Measure,
    TritonTemplate,
    ceiling_quotient,
    tile_constants,
)
from inductor_rocm.tuning.standalone import measured

NAME = "packed_gemm"
HIP_BODY = "gemm/packed/gemm.hip.jinja"
DECODING, TILED = "gemm/packed/decoding.h", "gemm/packed/tiled.h"
# The class and the header of each way to multiply in the streaming kernel.
LANES = {
    Lanes.VECTOR: ("VectorLanes", "gemm/packed/streamed.h"),
    Lanes.PAIRS: ("PairLanes", "gemm/packed/pair_lanes.h"),
    Lanes.MATRIX: ("MatrixLanes", "gemm/packed/matrix_lanes.h"),
}
_WRITERS = ("addresses", "arithmetic", "units", "hip_decoder", "sharing", "triton_decoder")
_DEEPEST_TILED_UNIT, _WIDEST_TILED_UNIT = 32, 4

HipConfig = StreamConfig | HipGemmConfig


def _named_parts(problem: PackedProblem) -> dict[str, PackedProblem]:
    return problem.named_parts()  # type: ignore[return-value]


def tile_decoder(
    part: PackedProblem, number: str, tile: tuple[int, int], chip: Chip
) -> tuple[list[str], TileDecoder]:
    pointers = [name.upper() for name in part.weight_names(number)]
    return pointers, TileDecoder(
        part.recipe, part.torch_dtype, chip, tile, pointers, part.aligned, number
    )


def triton_launches(problem: PackedProblem, config: GemmConfig, chip: Chip) -> list[Launch]:
    source = with_decoders(launches.source(problem, "packed"), problem, config, chip)
    template = TritonTemplate(NAME, source, launches.grid)
    return launches.triton_launches(problem, config, chip, template)


def with_decoders(source: str, problem: PackedProblem, config: GemmConfig, chip: Chip) -> str:
    """Give a Triton template the statements that decode each matmul's weights."""
    tile = config.block_k, launches.for_each_matmul(problem, config).block_n
    return templates.with_data(source, decoders=_decoders(problem, config.block_m == 1, tile, chip))


@functools.lru_cache(maxsize=256)
def _decoders(
    problem: PackedProblem, is_one_row: bool, tile: tuple[int, int], chip: Chip
) -> list[dict[str, object]]:
    generated: list[dict[str, object]] = []
    for number, part in _named_parts(problem).items():
        pointers, decoder = tile_decoder(part, number, tile, chip)
        shape, statements, total = decoder.one_row() if is_one_row else ("", decoder.weights(), "")
        generated.append(
            {"arguments": pointers, "shape": shape, "statements": statements, "total": total}
        )
    return generated


def unit_for(part: PackedProblem, config: HipConfig, chip: Chip) -> Unit | None:
    recipe = part.recipe
    if isinstance(config, StreamConfig):
        unit = streamed_unit(recipe, config.block_k, config.block_n // config.lanes_n)
        lacks_pairs = unit and not hip_decoder.has_pairs(recipe, unit, part.torch_dtype)
        return None if lacks_pairs and config.lanes == Lanes.PAIRS else unit
    share = max(config.block_n * config.block_k // (config.num_warps * chip.wave_size), CHUNK)
    width = 1 if recipe.runs_along_k else min(share // CHUNK, _WIDEST_TILED_UNIT)
    depth = min(share // width, config.block_k, _DEEPEST_TILED_UNIT)
    return find_unit(recipe, depth, width, is_contiguous=True)


def hip_launches_for(problem: PackedProblem, config: HipConfig, chip: Chip) -> list[Launch]:
    named, tensors, splits = _named_parts(problem), problem.tensors(), config.split_k > 1
    stored, planes, sums = launches.outputs(problem, config)
    biases = {number: f"bias{number}" for number in named if problem.bias and not splits}
    measures = {"m": Measure("a", 0), "k": Measure("a", 1)}
    for name, axes in ({"a": "mk"} | dict.fromkeys(biases.values(), "mn")).items():
        measures |= {
            f"{name}_{axis}": Measure(name, at, is_stride=True) for at, axis in enumerate(axes)
        }
    dims = {name: measured(each, tensors) for name, each in measures.items()}
    tiles = [ceiling_quotient(part.n.value, config.block_n) for part in named.values()]
    starts = dict(zip(named, itertools.accumulate(tiles, initial=0), strict=False))
    outputs = dict(zip(named, stored, strict=True))

    def bias(name: str) -> str:
        return f"float({name}[row * {name}_m + (column + i) * {name}_n])"

    described = [
        {
            "place": sharing.place("tile", firsts := [starts[n] for n in each.parts]),
            "tiles": (firsts[0], firsts[-1] + ceiling_quotient(each.widths[-1], config.block_n)),
            "first_tile": sharing.own(firsts),
            "columns": sharing.own(each.widths),
            "decoder": each.weights,
            "bias": biases and sharing.own(bias(biases[number]) for number in each.parts),
            "outputs": [outputs[number] if number else None for number in each.parts],
        }
        for each in shared_code(problem, config, chip)
    ]
    is_streamed, along_k = isinstance(config, StreamConfig), problem.layout[0] == "r"
    lanes, header = (
        LANES[Lanes(config.lanes)] if isinstance(config, StreamConfig) else (None, TILED)
    )
    element = cpp_type(problem.torch_dtype)
    body = templates.parsed(templates.text(HIP_BODY)).render(
        T=element,
        Result="float" if splits else element,
        constants={name: dim.value for name, dim in dims.items() if not dim.dynamic},
        settings=settings(config),
        lanes=lanes,
        a_along_k=along_k,
        a_width=hip_launches.load_width(tensors["a"], -1 if along_k else -2),
        parts=described,
        alpha="" if splits else hip_launches.factor(problem.alpha),
        beta=hip_launches.factor(problem.beta),
    )
    held = 1 if is_streamed else 16 * 16 // chip.wave_size
    template = HipTemplate(
        name=NAME,
        config=vars(config) | {"siblings": len(problem.siblings)},
        threads=config.num_warps * chip.wave_size,
        headers=[*headers(problem), header],
        max_width=hip_launches.store_width(problem, held),
        has_few_sums=is_streamed,
        body=body,
        writes=stored[1:],
    )
    weights = [name for number, part in named.items() for name in part.weight_names(number)]
    matmul = HipLaunch(
        template=template,
        constants=tile_constants(config) | {"BATCHED": False, "SIBLING_TILES_N": sum(tiles[1:])},
        grid=launches.grid,
        arguments=["a", *weights, *biases.values(), *stored[1:]],
        writes=stored[1:],
        scalars={name: measures[name] for name, dim in dims.items() if dim.dynamic},
        output=stored[0],
        scratch=planes,
    )
    return [matmul, *sums]


def settings(config: HipConfig) -> dict[str, int]:
    if isinstance(config, HipGemmConfig):
        return hip_launches.settings(config)
    sizes = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "LANES_N": config.lanes_n}
    return sizes | {
        "WAVES": config.num_warps,
        "STAGES": config.num_stages,
        "SPLIT_K": config.split_k,
    }


def shared_code(problem: PackedProblem, config: HipConfig, chip: Chip) -> list[sharing.Sharing]:
    named = _named_parts(problem)
    units = (unit_for(part, config, chip) for part in named.values())
    return sharing.find_sharing(named, units, config.block_n)


def headers(problem: PackedProblem) -> list[str]:
    """The code that reports a bad index is large, so only a kernel that reads one gets it."""
    has_index = any(indices_in(part.recipe.weight) for part in _named_parts(problem).values())
    return ["gemm/packed/checked.h"] * has_index


@functools.cache
def decoders() -> list[str]:
    """The text that turns a recipe into a part of a kernel, for the tuning cache's key."""
    writers = (Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in _WRITERS)
    return [
        *writers,
        templates.text(hip_decoder.TEMPLATE),
        templates.with_headers(f'#include "{DECODING}"\n'),
    ]
