"""How values differ between the lanes of a vector, and so which accesses can be wide.

A thread takes `width` neighbours along one axis, starting at a multiple of `width`. In a peeled
row it is the peel's index, and not `r`, that starts at such a multiple.
"""

from __future__ import annotations

import math

import torch

from inductor_rocm.codegen.fuser.ir import Buffer, Op, Program, Store, Value

VECTOR_BYTES = 16
_PHILOX_WORDS = 4
_INDEX_TYPES = (torch.int32, torch.int64)
_DIVISION_STEPS = {"/": 0, "floor_div": 0, "%": 1, "floor_mod": 1}  # "/" and "%" take naturals


class Lanes:
    def __init__(self, program: Program, axis: str, width: int) -> None:
        self.axis, self.width = axis, width
        self._stores, self._peel = program.stores, program.peel
        self._steps: dict[Value, int | None] = {}
        self._factors: dict[Value, int] = {}  # a power of two that divides the first lane's value
        for value in program.values:
            self._factors[value] = math.gcd(self._factor(value), VECTOR_BYTES)
            self._steps[value] = self._step(value) if width > 1 else 0

    def step(self, value: Value) -> int | None:
        """What the value gains from each lane to the next. None if it must be computed for each."""
        return self._steps[value]

    def is_vector(self, value: Value) -> bool:
        """Whether one call gives all its lanes."""
        if value.op is Op.CALL and value.detail == "random_uniform":
            seed, position = value.args
            is_aligned = self.width % _PHILOX_WORDS == self._factors[position] % _PHILOX_WORDS == 0
            return is_aligned and (self._steps[seed], self._steps[position]) == (0, 1)
        return self.is_vector_load(value)

    def is_vector_load(self, load: Value) -> bool:
        return load.op is Op.LOAD and self._is_vector(load.detail, *load.args)

    def is_vector_store(self, store: Store) -> bool:
        """All the stores to a buffer are vectors or none is, which keeps them in their order."""
        peers = (other for other in self._stores if other.buffer == store.buffer)
        return all(not s.is_atomic and self._is_vector(s.buffer, s.index, s.mask) for s in peers)

    def _is_vector(self, buffer: Buffer, index: Value, mask: Value | None = None) -> bool:
        alignment = min(self.width, VECTOR_BYTES // buffer.dtype.itemsize)
        is_aligned = buffer.is_aligned and self._factors[index] % alignment == 0
        return is_aligned and self._steps[index] == 1 and (mask is None or self._steps[mask] == 0)

    def _factor(self, value: Value) -> int:
        if value.dtype not in _INDEX_TYPES:
            return 1
        if self._peel and value is self._peel.index:
            return self.width
        factors = [self._factors[arg] for arg in value.args]
        match value.op, value.detail:
            case Op.CONSTANT, number:
                return number
            case Op.SCALAR, scalar:
                return scalar.multiple_of
            case Op.AXIS, self.axis:
                return 1 if self._peel else self.width
            case Op.CAST, _:
                return factors[0]
            case Op.INFIX, "*":
                return math.prod(factors)
            case (Op.INFIX, "+" | "-" | "%") | (Op.CALL, "floor_mod"):
                return min(factors)
        return 1

    def _step(self, value: Value) -> int | None:
        if value.op is Op.AXIS:
            return int(value.detail == self.axis)
        if value.op is Op.RESULT:
            return None
        if value.op is Op.REDUCE:
            return None if self.axis == "x" else 0
        steps = [self._steps[arg] for arg in value.args]
        if all(step == 0 for step in steps):
            return 0
        known = [step for step in steps if step is not None]
        if known != steps or value.op not in (Op.CAST, Op.INFIX, Op.CALL):
            return None
        if value.op is Op.CAST:
            return known[0] if self._keeps_step(value) else None
        if value.detail in ("+", "-"):
            return known[0] + known[1] if value.detail == "+" else known[0] - known[1]
        if value.detail == "*":
            factor = value.args[0]  # a constant is always written first
            return factor.detail * known[1] if factor.is_constant else None
        # An aligned vector lies wholly on one side of each multiple of its width.
        if known == [1, 0] and all(self._factors[arg] % self.width == 0 for arg in value.args):
            if value.detail in ("<", ">="):
                return 0
            # By a negative divisor, a floor division changes just after each multiple, not at it.
            if value.op is Op.INFIX or _is_natural(value.args[-1]):
                return _DIVISION_STEPS.get(value.detail)
        return None

    def _keeps_step(self, cast: Value) -> bool:
        """A narrower type may wrap round, but not inside an aligned vector."""
        (source,) = cast.args
        if cast.dtype not in _INDEX_TYPES:
            return False
        is_aligned = self._steps[source] == 1 and self._factors[source] % self.width == 0
        return is_aligned or cast.dtype.itemsize >= source.dtype.itemsize


def _is_natural(value: Value) -> bool:
    """Whether it is a constant or a size that is known not to be negative."""
    if value.op is Op.CAST and value.dtype is torch.int64:
        (value,) = value.args
    return (
        value.detail >= 0 if value.is_constant else value.op is Op.SCALAR and value.detail.natural
    )
