"""The memory that a timing takes. Nothing is allocated here."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from inductor_rocm.autotune.tensors import DIVISORS, Dim, Tensor
from inductor_rocm.heuristics.targets import MIB

ALIGNMENT = 512  # of each part of the arena, as of the allocator's own blocks
SLACK_BYTES = 4 * MIB  # the allocator's rounding, and the scratch space of a few reductions
MIN_SLICE_BYTES = MIB
_MAX_SLICE_BYTES = 64 * MIB


class Problem(Hashable, Protocol):
    """One call of an op, as a frozen dataclass. Its `str` names it in the tuning cache."""

    @property
    def flops(self) -> int: ...

    def tensors(self) -> dict[str, Tensor]:
        """The kernel's tensors, by name."""


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Plan(Generic[P]):
    """The problem to time, and the sizes of what is needed besides its tensors."""

    problem: P
    slice_bytes: int  # for partial sums, and then for the reference, a slice at a time
    flush_bytes: int

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What the arena holds."""
        return self.problem.tensors()

    @property
    def arena_bytes(self) -> int:
        operands = sum(map(tensor_bytes, self.tensors.values()))
        return operands + padded(self.slice_bytes) + padded(self.flush_bytes)

    def has_room_for(self, config: Any) -> bool:
        return True


def share_out(spare: int, least: int, useful: int, flush_bytes: int) -> tuple[int, int] | None:
    """Divide what the tensors leave between the slice and the flush, if the least slice fits.

    The flush gives way before the problem does. Operands that crowd it out of memory are larger
    than the caches, and so flush themselves.
    """
    spare -= SLACK_BYTES
    if spare < least:
        return None
    slice_bytes = max(least, min(useful, _MAX_SLICE_BYTES, _floored(spare // 4)))
    return slice_bytes, min(flush_bytes, _floored(spare - slice_bytes))


def padded(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def tensor_bytes(tensor: Tensor) -> int:
    """The arena space for one tensor. A misaligned one starts an element late."""
    return padded((tensor.span + (not tensor.aligned)) * tensor.item_bytes)


def packed_strides(tensor: Tensor) -> tuple[Dim, ...]:
    """Shrink a tensor's strides as far as their order and their alignment allow."""
    strides, extent = list(tensor.strides), 1
    for axis in sorted(range(len(strides)), key=lambda axis: tensor.strides[axis].value):
        old = strides[axis].value
        new = min(
            old, extent + (old - extent) % DIVISORS[0]
        )  # 0, and any overlap, stay as they are
        strides[axis] = replace(strides[axis], value=new)
        extent = max(extent, new * tensor.shape[axis].value)
    return tuple(strides)


def _floored(count: int) -> int:
    return count // ALIGNMENT * ALIGNMENT
