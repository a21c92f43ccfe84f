"""The index into some tensor that every weight needs, for all the weights at once.

Views, `cat` and `repeat_interleave` turn (k, n) into indices of the form `f(k) + g(n)`. So two
vectors hold such an index exactly, however large the matrix is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from inductor_rocm.ops.gemm.packed.layouts import Integers

Mask = npt.NDArray[np.bool_]

MOST_CASES = 256


class Unreadable(Exception):
    """The graph does something that no recipe can say. The message completes "because ..."."""


class Region(NamedTuple):
    """Some rows and some columns of the weights."""

    k: Mask
    n: Mask

    def overlap(self, other: Region) -> Region | None:
        k, n = self.k & other.k, self.n & other.n
        return Region(k, n) if k.any() and n.any() else None

    @property
    def key(self) -> Hashable:
        return np.packbits(self.k).tobytes(), np.packbits(self.n).tobytes()


class Term(NamedTuple):
    """A part of an index that is not of the form `f(k) + g(n)`, such as one read from memory."""

    value: Any
    bound: int  # it is at least 0, and less than this


def _zero() -> Integers:
    return np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class Index:
    """`k[row] + n[column]`, plus a multiple of each term. A vector of length 1 is a constant."""

    k: Integers = field(default_factory=_zero)
    n: Integers = field(default_factory=_zero)
    terms: Mapping[Term, int] = field(default_factory=dict)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.k + other, self.n, self.terms)
        sums = {t: self.terms.get(t, 0) + other.terms.get(t, 0) for t in self.terms | other.terms}  # type: ignore[operator]
        return Index(self.k + other.k, self.n + other.n, {t: c for t, c in sums.items() if c})

    def __mul__(self, factor: int) -> Index:
        terms = {term: count * factor for term, count in self.terms.items()}
        return Index(self.k * factor, self.n * factor, terms) if factor else Index()

    @functools.cached_property
    def key(self) -> Hashable:
        return self.k.tobytes(), self.n.tobytes(), tuple(self.terms.items())

    def within(self, region: Region) -> tuple[Integers, Integers]:
        return _within(self.k, region.k), _within(self.n, region.n)

    def quotient(self, divisor: int, region: Region) -> Index | None:
        """`self // divisor`, unless the remainders of its parts can add up to the divisor."""
        k, n = self.within(region)
        shift = int(k[0]) if np.ptp(k) == 0 else -int(n.min())  # a constant may go with either
        rest = {term: count for term, count in self.terms.items() if count % divisor}
        most = ((k - shift) % divisor).max() + ((n + shift) % divisor).max()
        most += sum(count * (term.bound - 1) for term, count in rest.items())
        if most >= divisor or min(rest.values(), default=0) < 0:
            return None
        whole = {term: count // divisor for term, count in self.terms.items() if term not in rest}
        return Index((self.k - shift) // divisor, (self.n + shift) // divisor, whole)

    def along_one_axis(self, region: Region) -> tuple[str, Integers]:
        """Return "k" or "n", and its values along that axis, if it depends on nothing else."""
        k, n = self.within(region)
        if self.terms or (np.ptp(k) and np.ptp(n)):
            raise Unreadable("it chooses between tensors by both the row and the column")
        return ("n", self.n + k[0]) if np.ptp(n) else ("k", self.k + n[0])

    def cases(self, region: Region, classify: Any = np.asarray) -> Iterator[tuple[Region, int]]:
        """Split the region by this index's values, or by what `classify` makes of them."""
        axis, values = self.along_one_axis(region)
        mask, classes = getattr(region, axis), classify(values)
        distinct = np.unique(_within(classes, mask))
        if len(distinct) > MOST_CASES:
            raise Unreadable("too many of its rows or columns have a constant of their own")
        for each in distinct:
            yield region._replace(**{axis: mask & (classes == each)}), int(each)


def _within(values: Integers, mask: Mask) -> Integers:
    return values if len(values) == 1 else values[mask]


Indices = Sequence[Index]  # one for each axis of a tensor


def replaced(at: Indices, axis: int, index: Index) -> Indices:
    changed = list(at)
    changed[axis] = index
    return changed


def flattened(at: Indices, strides: Sequence[int]) -> Index:
    return sum((index * stride for index, stride in zip(at, strides, strict=True)), Index())


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
