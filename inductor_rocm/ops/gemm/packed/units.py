"""The weights that one lane of a HIP kernel decodes together, and the loads that bring them in.

Within such a unit every bit lies at a constant distance from the unit's first, so all the shifts
and masks are constants, and a scale is read once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.gemm.hip import CHUNK
from inductor_rocm.ops.gemm.packed.layouts import Integers, Layout, fit, locate
from inductor_rocm.ops.gemm.packed.recipe import Field, Position, Recipe
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES

_HEADER_BITS = (128, 64)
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


class Pick(NamedTuple):
    """One word that is cut from a block's header, which is loaded whole, at a place that varies."""

    first: int  # the header's first word
    position: Position  # in the header
    choices: Sequence[int]  # the words of the header that it may be in
    word: int  # that it fills


@dataclass(frozen=True, eq=False)
class Unit:
    depths: Integers  # each k in it, counted from its first. They come in whole chunks.
    width: int  # its columns, which are neighbours
    starts: Integers  # the first k of each unit in a column
    numbering: Layout  # from a unit's number to its first k
    sources: Sequence[Source]
    picks: Sequence[Pick]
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


def streamed_unit(recipe: Recipe, depth: int, columns: int) -> Unit | None:
    """For a lane that takes so many columns, as one unit or as several."""
    return find_unit(recipe, depth, 1 if recipe.runs_along_k else columns)


def count_loads(recipe: Recipe, depth: int, columns: int, chip: Chip) -> int:
    """Those that bring in so many weights. Only AMD's wide loads work at any address."""
    if (unit := streamed_unit(recipe, depth, columns)) is None:
        return 0
    runs = [run for source in unit.sources for run in source.runs]
    widths = (ALIGNMENT_BYTES if chip.backend == "hip" else max(run.alignment, 4) for run in runs)
    loads = sum(-(-run.length // width) for run, width in zip(runs, widths, strict=True))
    return loads * depth * columns // (len(unit.depths) * unit.width)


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
    best = [*neighbours[:least], *sharing[0], CHUNK, *itertools.chain(*sharing[1:]), *neighbours]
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
    loads = _Loads(recipe, (starts, depths), (np.arange(0, recipe.n, width), np.arange(width)))
    if not loads.plan():
        return None
    return Unit(
        depths, width, starts, numbering, loads.sources, loads.picks, loads.places, loads.words
    )


_Bits = dict[Field, Integers]  # where each field is in the first unit, for each k and column


class _Loads:
    """Each axis is given as the first index of every unit, and the offsets within a unit."""

    def __init__(self, recipe: Recipe, *axes: tuple[Integers, Integers]) -> None:
        self._recipe, self._axes = recipe, axes
        self.sources: list[Source] = []
        self.picks: list[Pick] = []
        self.places: _Bits = {}
        self.words = 0

    def plan(self) -> bool:
        """Return whether all units are alike."""
        groups: dict[object, _Bits] = {}
        for field in dict.fromkeys(f for c in self._recipe.codes for f in c.fields if not f.moves):
            layouts = zip((field.position.k, field.position.n), self._axes, strict=True)
            down, across = (
                locate(x, firsts[:, None] + offsets) for x, (firsts, offsets) in layouts
            )
            if any((each - each[:, :1] != each[0]).any() for each in (down, across)):
                return False
            shifts = (down[:, 0] % 8).any() or (across[:, 0] % 8).any()
            key = field.tensor, down[:, 0].tobytes(), across[:, 0].tobytes(), shifts and field
            groups.setdefault(key, {})[field] = field.position.offset + down[0][:, None] + across[0]
        rest = [*groups.values()]
        for size in _HEADER_BITS:
            headers: dict[Any, list[_Bits]] = {}
            for group in rest:
                headers.setdefault(self._header(group, size), []).append(group)
            rest = headers.pop(None, [])
            for (tensor, header), members in headers.items():
                if len(members) > 2:
                    self._load_header(tensor, header, size, members)
                else:
                    rest += members
        return all(map(self._load, rest))

    def _moves(self, position: Position) -> tuple[Integers, Integers]:
        """How far it is from one unit to each of the others, along each axis."""
        return locate(position.k, self._axes[0][0]), locate(position.n, self._axes[1][0])

    def _header(self, group: _Bits, size: int) -> tuple[int, Position] | None:
        """The tensor and the place of aligned bits that always hold the group, within one word."""
        first, (least, end) = next(iter(group)), _extent(group)
        position = first.position
        inner = self._moves(Position(0, _inner(position, size)))[0] + least % size
        fits = inner.min() >= 0 and inner.max() < size and (inner % 32 + end - least).max() <= 32
        if not fits or self._recipe.is_own(position) or any(d.stride % size for d in position.n):
            return None
        header = Position(
            least // size * size, tuple(d for d in position.k if d.stride % size == 0), position.n
        )
        is_inside = (
            self._recipe.extremes(header)[1] + size <= 8 * self._recipe.tensors[first.tensor].nbytes
        )
        return (first.tensor, header) if is_inside else None

    def _load_header(self, tensor: int, header: Position, size: int, groups: list[_Bits]) -> None:
        first = self.words
        self.sources.append(Source(tensor, header, [Run(0, size // 8, size // 8, first)]))
        self.words += size // 32
        for group in groups:
            least = _extent(group)[0]
            inner = Position(least % size, _inner(next(iter(group)).position, size))
            choices = np.unique((self._moves(inner)[0] + inner.offset) // 32)
            self.picks.append(Pick(first, inner, choices.tolist(), self.words))
            self.places |= {field: bits - least + 32 * self.words for field, bits in group.items()}
            self.words += 1

    def _load(self, group: _Bits) -> bool:
        first, least = next(iter(group)), _extent(group)[0]
        down, across = self._moves(first.position)
        shifts = {(least + i + j) % 8 for i in np.unique(down % 8) for j in np.unique(across % 8)}
        origin = least if len(shifts) > 1 else least // 8 * 8
        relative = {field: bits - origin for field, bits in group.items()}
        if len(shifts) > 1 and (relative[first] % 8).max() + max(shifts) + first.width > 8:
            return False
        step = np.gcd.reduce(np.concatenate([down, across, [8 * ALIGNMENT_BYTES]])) // 8 or 1
        room = self._recipe.tensors[first.tensor].nbytes - (origin + down.max() + across.max()) // 8
        runs, moved = [], np.zeros(_extent(relative)[1] // 8 + 1, np.int64)
        for start, end in _spans(relative):
            whole = -(-(end - start) // 4) * 4  # three bytes take two loads, and four take one
            length = whole if (end - start) % 4 == 3 and start + whole <= room else end - start
            runs.append(Run(start, length, math.gcd(step, origin // 8 + start), self.words))
            moved[start:end] = 32 * self.words - 8 * start
            self.words += whole // 4
        self.places |= {field: bits + moved[bits // 8] for field, bits in relative.items()}
        self.sources.append(Source(first.tensor, replace(first.position, offset=origin), runs))
        return True


def _inner(position: Position, size: int) -> Layout:
    return tuple(digit for digit in position.k if digit.stride % size)


def _extent(group: _Bits) -> tuple[int, int]:
    ends = (int(bits.max()) + field.width for field, bits in group.items())
    return min(int(bits.min()) for bits in group.values()), max(ends)


def _spans(bits: _Bits) -> list[tuple[int, int]]:
    """The first byte of each run that holds some of these fields, and the byte after its last."""
    firsts = ((int(byte), f.width) for f, each in bits.items() for byte in np.unique(each // 8))
    spans: list[tuple[int, int]] = []
    for start, width in sorted(firsts):
        end = start + -(-width // 8)
        if spans and start - spans[-1][1] <= _WIDEST_GAP:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans
