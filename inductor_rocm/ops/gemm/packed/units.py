"""The weights that one lane of a HIP kernel decodes together, and the loads that bring them in.

Within such a unit every bit lies at a constant distance from the unit's first, so all the shifts
and masks are constants, and a scale is read once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inductor_rocm.heuristics.gemm.hip import CHUNK
from inductor_rocm.ops.gemm.packed.layouts import Integers, Layout, fit, locate
from inductor_rocm.ops.gemm.packed.recipe import Field, Position, Recipe
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES

_WIDEST_GAP = 3  # bytes that a load may bring in for nothing


class Run(NamedTuple):
    """Neighbouring bytes that are loaded into the unit's words."""

    start: int  # in bytes from its source
    length: int
    alignment: int  # that its address always has, if the tensor's is aligned
    word: int  # the first that it fills


class Source(NamedTuple):
    """A place that moves with the unit. If it lies inside a byte, the words are shifted down."""

    tensor: int
    position: Position
    runs: Sequence[Run]


@dataclass(frozen=True, eq=False)
class Unit:
    depths: Integers  # each k in it, counted from its first. They come in whole chunks.
    width: int  # its columns, which are neighbours
    starts: Integers  # the first k of each unit in a column
    numbering: Layout  # from a unit's number to its first k
    sources: Sequence[Source]
    places: dict[Field, Integers]  # for each k and column, the bit of the words where it starts
    words: int

    def group(self, positions: Iterable[Position]) -> int:
        """How many of its depths in a row have all these positions in common."""
        size = len(self.depths)
        for position in positions:
            places = locate(position.k, self.starts[:, None] + self.depths)
            while np.ptp(places.reshape(-1, size), axis=1).any():
                size //= 2
        return size


@functools.lru_cache(maxsize=1024)
def find_unit(recipe: Recipe, depth: int, width: int, is_contiguous: bool = False) -> Unit | None:
    """The largest unit within those sizes that the recipe allows. There may be none."""
    for columns in (2**power for power in reversed(range(width.bit_length()))):
        for steps in _steps(recipe, depth, is_contiguous) if recipe.n % columns == 0 else ():
            if unit := _unit(recipe, steps, columns):
                return unit
    return None


def _steps(recipe: Recipe, depth: int, is_contiguous: bool) -> Iterator[Sequence[int]]:
    """Each step along K doubles a unit. The best take in weights that share bytes with it."""
    neighbours = [2**power for power in range(depth.bit_length() - 1)]
    sharing = [
        [
            digit.below << power
            for digit in field.position.k
            for power in range(((digit.size or 2) - 1).bit_length())
            if abs(digit.stride) << power < 8
        ]
        for field in recipe.own_fields
    ]
    least = CHUNK.bit_length() - 1
    best = [*neighbours[:least], *sharing[0], CHUNK, *sum(sharing[1:], []), *neighbours]
    for count in range(len(neighbours), least - 1, -1):
        if not is_contiguous:
            yield sorted([*dict.fromkeys(best)][:count])
        yield neighbours[:count]


def _unit(recipe: Recipe, steps: Sequence[int], width: int) -> Unit | None:
    every, depths = np.arange(recipe.k), np.zeros(1, np.int64)
    for step in steps:
        depths = np.concatenate([depths, depths + step])
    starts = every[sum(every // step % 2 for step in steps) == 0]
    covers = np.array_equal(np.sort((starts[:, None] + depths).ravel()), every)
    if not covers or (numbering := fit(starts)) is None or (starts % CHUNK).any():
        return None
    axes = (starts, depths), (np.arange(0, recipe.n, width), np.arange(width))

    moving_alike: dict[object, list[tuple[Field, Integers]]] = {}
    for field in dict.fromkeys(f for code in recipe.codes for f in code.fields if not f.moves):
        layouts = field.position.k, field.position.n
        down, across = (locate(x, a[:, None] + b) for x, (a, b) in zip(layouts, axes, strict=True))
        if any((each - each[:, :1] != each[0]).any() for each in (down, across)):
            return None
        shifts = (down[:, 0] % 8).any() or (across[:, 0] % 8).any()
        key = field.tensor, down[:, 0].tobytes(), across[:, 0].tobytes(), shifts and field
        bits = field.position.offset + down[0][:, None] + across[0]
        moving_alike.setdefault(key, []).append((field, bits))

    sources, places, words = [], {}, 0
    for members in moving_alike.values():
        first = members[0][0]
        layouts = first.position.k, first.position.n
        down, across = (locate(x, a) for x, (a, _) in zip(layouts, axes, strict=True))
        least = min(int(bits.min()) for _, bits in members)
        shifts = {(least + i + j) % 8 for i in np.unique(down % 8) for j in np.unique(across % 8)}
        origin = least if len(shifts) > 1 else least // 8 * 8
        relative = {field: bits - origin for field, bits in members}
        if len(shifts) > 1 and (relative[first] % 8).max() + max(shifts) + first.width > 8:
            return None
        step = np.gcd.reduce([*down, *across, 8 * ALIGNMENT_BYTES]) // 8 or 1
        room = recipe.tensors[first.tensor].nbytes - (origin + down.max() + across.max()) // 8
        runs, moved = [], np.zeros(max(bits.max() for bits in relative.values()) // 8 + 1, np.int64)
        for start, end in _spans(relative):
            whole = -(-(end - start) // 4) * 4  # three bytes take two loads, and four take one
            length = whole if (end - start) % 4 == 3 and start + whole <= room else end - start
            runs.append(Run(start, length, math.gcd(step, origin // 8 + start), words))
            moved[start:end] = 32 * words - 8 * start
            words += whole // 4
        places |= {field: bits + moved[bits // 8] for field, bits in relative.items()}
        sources.append(Source(first.tensor, Position(origin, *layouts), runs))
    return Unit(depths, width, starts, numbering, sources, places, words)


def _spans(bits: dict[Field, Integers]) -> list[tuple[int, int]]:
    """The first byte of each run that holds some of these fields, and the byte after its last."""
    firsts = ((int(byte), f.width) for f, each in bits.items() for byte in np.unique(each // 8))
    spans: list[tuple[int, int]] = []
    for start, width in sorted(firsts):
        end = start + -(-width // 8)
        if spans and start - spans[-1][1] <= _WIDEST_GAP:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans
