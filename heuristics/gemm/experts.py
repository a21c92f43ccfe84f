"""Rank a grouped matmul's configs. Its rows are shared unevenly among some experts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.gemm.cost import Size
from inductor_rocm.heuristics.gemm.footprint import Inputs
from inductor_rocm.heuristics.gemm.tiles import Ranking
from inductor_rocm.heuristics.targets import Target

# Tiles for the average expert take turns with shorter ones, which waste fewer rows.
SHARES = (1, 0.5)
_ENOUGH_STAGES = 3  # for one step to load while a matrix instruction still reads the last


def busy_experts(experts: int, rows: int) -> int:
    """How many are likely to get any row."""
    return max(round(experts * (1 - (1 - 1 / experts) ** rows)), 1)


def in_turns(rankings: Iterable[Iterable[GemmConfig]]) -> list[GemmConfig]:
    """K is not split, and the idle end of the grid must not all go to one die."""
    turns = filter(None, itertools.chain(*itertools.zip_longest(*rankings)))
    return [*dict.fromkeys(replace(each, xcds=1) for each in turns if each.split_k == 1)]


def for_short_loops(ranked: Sequence[GemmConfig], k: int) -> list[GemmConfig]:
    """Where `k` is too short to fill a config's pipeline, a shallower one takes its place.

    The stages that it saves leave LDS for another workgroup, which hides the tile's start and end.
    """
    tile = operator.attrgetter("block_m", "block_n", "block_k", "num_warps")
    shallow = {tile(each): each for each in ranked if each.num_stages == _ENOUGH_STAGES}

    def suited(config: GemmConfig) -> GemmConfig:
        is_too_deep = config.num_stages > max(k // config.block_k, _ENOUGH_STAGES)
        return shallow.get(tile(config), config) if is_too_deep else config

    return [*dict.fromkeys([*map(suited, ranked), *ranked])]


class ExpertsRanking(Ranking):
    """`size` has the experts as its batch, and the rows of them all."""

    def __init__(self, target: Target, inputs: Inputs, size: Size, triton: tuple[int, int]) -> None:
        busy = busy_experts(size.batch, size.m)
        average, *others = (
            size._replace(batch=busy, m=math.ceil(x * size.m / busy)) for x in SHARES
        )
        super().__init__(target, inputs, average, triton)
        lists = [self.candidates, *(Ranking(target, inputs, x, triton).candidates for x in others)]
        known = {replace(x.config, xcds=1): x for each in lists for x in each}
        ranked = in_turns([x.config for x in each] for each in lists)
        self.candidates = [known[config]._replace(config=config) for config in ranked]
