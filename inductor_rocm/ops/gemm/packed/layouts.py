"""Where something lies, as a function of one index. `fit` finds the function from its values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]


class Digit(NamedTuple):
    """`index // below % size * stride`. The highest digit of an index has no size."""

    below: int
    size: int | None
    stride: int

    def of(self, index: Any) -> Any:
        quotient = index // self.below
        return quotient % self.size if self.size else quotient


Layout = tuple[Digit, ...]  # their sum, lowest first; a digit whose stride is 0 is left out


def locate(layout: Layout, index: Any) -> Any:
    """`index` is a number, an array or a tensor."""
    return sum((digit.of(index) * digit.stride for digit in layout), index * 0)


def fit(places: Integers) -> Layout | None:
    """Return the layout that gives `places - places[0]`, or None if they follow no such pattern."""
    digits, below = [], 1
    while len(places) > 1:
        steps = np.diff(places)
        breaks = np.flatnonzero(steps != steps[0]) + 1
        size = int(np.gcd.reduce(breaks)) if len(breaks) else None
        if size == 1:
            return None
        if steps[0]:
            digits.append(Digit(below, size, int(steps[0])))
        if size is None:
            break
        places, below = places[::size], below * size
    return tuple(digits)


def run_length(layout: Layout, length: int) -> int:
    """How many neighbours share one place, along an axis of that length."""
    return layout[0].below if layout else length


def remainders(layout: Layout, length: int, modulus: int) -> set[int]:
    """Every remainder that a place can have."""
    found = {0}
    for below, size, stride in layout:
        count = min(size or -(-length // below), modulus)
        found = {(each + step * stride) % modulus for each in found for step in range(count)}
    return found
