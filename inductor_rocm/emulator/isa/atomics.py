"""Read-modify-write operations, made to look as if the lanes had taken turns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..memory import Array, Memory
from .formats import BF16, F16, FORMATS, Format, join_halves, split_halves


def _compare_and_swap(old: Array, new: Array, expected: Array) -> Array:
    return np.where(old == expected, new, old)


@dataclass(frozen=True)
class Atomic:
    """`function` maps the value in memory and the lane's data to the value that replaces it."""

    format: Format
    function: Callable[..., Array]

    @property
    def compares(self) -> bool:
        """Whether the data is a new value and the one that it must replace."""
        return self.function is _compare_and_swap

    def apply(self, memory: Memory, addresses: Array, mask: Array | None, *data: Array) -> Array:
        """Updates memory, and returns the value that each lane found there."""
        found = np.zeros(addresses.shape, self.format.dtype)
        for cells, offsets, lanes in memory.resolve(addresses, self.format.bits // 8, mask):
            chosen = np.ones(addresses.shape, bool) if lanes is None else lanes
            update = self._swap_until_settled if self.compares else self._take_turns
            values = [each[chosen] for each in data]
            found[chosen] = update(cells.view(self.format.dtype), offsets, values)
        return found

    def _take_turns(self, cells: Array, offsets: Array, data: list[Array]) -> Array:
        """In round n, the nth lane of each address has its turn."""
        order = np.argsort(offsets, kind="stable")
        _, positions, left = np.unique(offsets[order], return_index=True, return_counts=True)
        found = np.empty(len(offsets), cells.dtype)
        while positions.size:
            lanes = order[positions]
            found[lanes] = old = cells[offsets[lanes]]
            cells[offsets[lanes]] = self.function(old, *(each[lanes] for each in data))
            positions, left = positions[left > 1] + 1, left[left > 1] - 1
        return found

    def _swap_until_settled(self, cells: Array, offsets: Array, data: list[Array]) -> Array:
        """Lanes that change nothing can all go at once, and in a retry loop that is all but one."""
        found = np.empty(len(offsets), cells.dtype)
        lanes = np.arange(len(offsets))
        while lanes.size:
            found[lanes] = old = cells[offsets[lanes]]
            new = self.function(old, *(each[lanes] for each in data))
            lanes, new = lanes[new != old], new[new != old]
            targets, winners = np.unique(offsets[lanes], return_index=True)
            cells[targets] = new[winners]
            lanes = np.delete(lanes, winners)
        return found


def _add_pairs(element: Format) -> Callable[[Array, Array], Array]:
    def add(old: Array, data: Array) -> Array:
        (a, b), (c, d) = split_halves(old, element), split_halves(data, element)
        return join_halves(a + c, b + d, element)

    return add


def _increment(old: Array, limit: Array) -> Array:
    return np.where(old >= limit, 0, old + 1)


def _decrement(old: Array, limit: Array) -> Array:
    return np.where((old == 0) | (old > limit), limit, old - 1)


# Name, its name before RDNA3, the letter of its type, and the operation.
_INTEGER_ROWS: list[tuple[str, str, str, Callable[..., Array]]] = [
    ("swap", "swap", "b", lambda old, data: data),
    ("cmpswap", "cmpswap", "b", _compare_and_swap),
    ("add", "add", "u", np.add),
    ("sub", "sub", "u", np.subtract),
    ("min", "smin", "i", np.minimum),
    ("max", "smax", "i", np.maximum),
    ("min", "umin", "u", np.minimum),
    ("max", "umax", "u", np.maximum),
    ("and", "and", "b", np.bitwise_and),
    ("or", "or", "b", np.bitwise_or),
    ("xor", "xor", "b", np.bitwise_xor),
    ("inc", "inc", "u", _increment),
    ("dec", "dec", "u", _decrement),
]


def _atomics() -> dict[str, Atomic]:
    atomics = {
        "pk_add_f16": Atomic(FORMATS["u32"], _add_pairs(F16)),
        "pk_add_bf16": Atomic(FORMATS["u32"], _add_pairs(BF16)),
    }
    for bits, old_suffix in (32, ""), (64, "_x2"):
        for name, old_name, letter, function in _INTEGER_ROWS:
            atomic = Atomic(FORMATS[f"{'i' if letter == 'i' else 'u'}{bits}"], function)
            atomics[f"{name}_{letter}{bits}"] = atomics[old_name + old_suffix] = atomic
        f = f"f{bits}"
        atomics[f"add_{f}"] = Atomic(FORMATS[f], np.add)
        for name, extremum in ("min", np.fmin), ("max", np.fmax):
            spellings = f"{name}_{f}", f"{name}_num_{f}", f"f{name}{old_suffix}"
            atomics |= dict.fromkeys(spellings, Atomic(FORMATS[f], extremum))
    return atomics


ATOMICS = _atomics()  # by the end of the opcode
