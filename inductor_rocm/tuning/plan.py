"""The memory that a timing takes. Nothing is allocated here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Generic

from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.tuning.problem import P
from inductor_rocm.tuning.tensors import DIVISORS, Dim, Tensor

ALIGNMENT = 512  # of each part of the arena, as of the allocator's own blocks
SLACK_BYTES = 4 * MIB  # the allocator's rounding, and the temporaries of a few reductions
_MAX_SCRATCH_BYTES = 64 * MIB


@dataclass(frozen=True)
class Plan(Generic[P]):
    """The problem to time, and the parts of the one allocation that holds all its tensors."""

    problem: P
    tensors: Mapping[str, Tensor]
    scratch_bytes: int  # for partial sums, and then for the library's answer, a slice at a time
    flush_bytes: int
    spare_bytes: int = 0  # what the budget has left, for temporaries that only save time

    @property
    def arena_bytes(self) -> int:
        operands = total_bytes(self.tensors.values())
        return operands + padded(self.scratch_bytes) + padded(self.flush_bytes)


def share_out(spare: int, least: int, useful: int, flush_bytes: int) -> tuple[int, int] | None:
    """Divide what the tensors leave between the scratch and the flush, if the least scratch fits.

    The flush gives way before the problem does. Operands that crowd it out of memory are larger
    than the caches, and so flush themselves.
    """
    spare -= SLACK_BYTES
    if spare < least:
        return None
    scratch_bytes = max(least, min(useful, _MAX_SCRATCH_BYTES, _floored(spare // 4)))
    return scratch_bytes, min(flush_bytes, _floored(spare - scratch_bytes))


def padded(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def tensor_bytes(tensor: Tensor) -> int:
    """The arena space for one tensor. A misaligned one starts an element late."""
    return padded((tensor.span + (not tensor.aligned)) * tensor.item_bytes)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(tensor_bytes, tensors))


def packed_strides(tensor: Tensor) -> tuple[Dim, ...]:
    """Shrink a tensor's strides as far as their order and their alignment allow."""
    strides, extent = list(tensor.strides), 1
    for axis in sorted(range(len(strides)), key=lambda axis: tensor.strides[axis].value):
        old = strides[axis].value
        new = min(old, extent + (old - extent) % DIVISORS[0])  # 0, or an overlap, stays as it is
        strides[axis] = replace(strides[axis], value=new)
        extent = max(extent, new * tensor.shape[axis].value)
    return tuple(strides)


def halved(size: Dim, period: int) -> Dim:
    """Halve a size, keeping its remainder modulo `period`. One under two periods stays as it is."""
    periods, rest = divmod(size.value, period)
    return replace(size, value=(periods + 1) // 2 * period + rest)


def _floored(count: int) -> int:
    return count // ALIGNMENT * ALIGNMENT
