"""An attention kernel in the terms that the model needs.

All four kernels have one form. A workgroup holds some *rows* of one sequence and their sums, and
walks along the other sequence a *step* at a time. The rows are queries, except in "dkdv".
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from inductor_rocm.errors import InvalidValue, suggest
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.config import ITEM_BYTES
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.ranking import checked_size
from inductor_rocm.support.quantities import power_of_two

KERNELS = ("forward", "decode", "dq", "dkdv")
DTYPES = ("fp16", "bf16", "fp32", "tf32")
MASKS = ("bool", "additive")
MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class AttentionShape:
    """One kernel of one call. `rank_attention` explains the fields."""

    batch: int
    heads: int
    seqlen_q: int
    seqlen_k: int
    head_dim: int
    dtype: str
    causal: bool = False
    kv_heads: int | None = None
    value_dim: int | None = None
    mask: str | None = None
    dropout: bool = False
    kernel: str = "forward"


class KernelTraits(NamedTuple):
    """All that shapes the code, whatever the lengths."""

    name: str
    arithmetic: str
    key_parts: tuple[int, ...]
    value_parts: tuple[int, ...]
    mask_bytes: int  # for each score
    dropout: bool
    takes_slices: bool = False  # whether its template has `slice_width`

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.arithmetic]

    @property
    def is_backward(self) -> bool:
        return self.name in ("dq", "dkdv")

    @property
    def streamed(self) -> int:
        """The values that are loaded for each position of a step."""
        return sum(self.key_parts) + sum(self.value_parts)

    @property
    def held(self) -> int:
        """The values of each row that are loaded once. A step multiplies all of them."""
        return self.streamed if self.is_backward else sum(self.key_parts)

    @property
    def sums(self) -> int:
        """The sums of each row. A step adds a product to all of them."""
        if self.name == "dkdv":
            return self.streamed
        return sum(self.key_parts if self.name == "dq" else self.value_parts)


class Extent(NamedTuple):
    """How much there is to do."""

    heads: int  # that get workgroups of their own, over the whole batch
    rows: int
    length: int  # of the sequence that a workgroup walks along
    walks: int  # how often it does so: in "dkdv", once for each query head of a group
    sharing: int  # the heads that walk along the same data
    causal: bool


def head_parts(head_dim: int, fewest: int = 1) -> tuple[int, ...]:
    """The powers of two, largest first, that a head is held in: 80 is 64 + 16, and 112 is 128."""
    padded = -(-_head_size("head_dim", head_dim) // MATRIX_SIDE) * MATRIX_SIDE
    first = 1 << padded.bit_length() - 1
    if first < padded and (second := power_of_two(padded - first)) < first:
        return first, second
    whole = power_of_two(padded)
    return (whole // 2,) * 2 if fewest > 1 and whole > MATRIX_SIDE else (whole,)


def describe_kernel(chip: Chip, call: AttentionShape, takes_slices: bool = False) -> KernelTraits:
    _choice("kernel", call.kernel, KERNELS)
    _choice("dtype", call.dtype, DTYPES)
    if call.mask is not None:
        _choice("mask", call.mask, MASKS)
    value_dim = call.head_dim if call.value_dim is None else call.value_dim
    return KernelTraits(
        call.kernel,
        chip.arithmetic(call.dtype),
        head_parts(call.head_dim),
        head_parts(_head_size("value_dim", value_dim)),
        {None: 0, "bool": 1, "additive": ITEM_BYTES[call.dtype]}[call.mask],
        _flag("dropout", call.dropout),
        takes_slices and call.kernel in ("dq", "dkdv"),
    )


def describe_extent(call: AttentionShape) -> Extent:
    batch, query_heads = checked_size("batch", call.batch), checked_size("heads", call.heads)
    heads, given = call.heads, call.heads if call.kv_heads is None else call.kv_heads
    kv_heads = checked_size("kv_heads", given)
    if heads and (not given or heads % given):
        raise InvalidValue(
            f"heads must be a multiple of kv_heads, but they are {heads} and {given}"
        )
    group = max(query_heads // kv_heads, 1)
    queries, keys = checked_size("seqlen_q", call.seqlen_q), checked_size("seqlen_k", call.seqlen_k)
    causal = _flag("causal", call.causal)
    if call.kernel == "decode":
        return Extent(batch * kv_heads, queries * group, keys, 1, 1, False)
    if call.kernel == "dkdv":
        return Extent(batch * kv_heads, keys, queries, group, 1, causal)
    return Extent(batch * query_heads, queries, keys, 1, group, causal)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidValue(
            f"unknown {name} {value!r} for attention: {suggest(str(value), choices)}"
        )


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidValue(f"{name} must be True or False, not {value!r}")
    return value


def _head_size(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 < value <= MAX_HEAD_DIM:
        raise InvalidValue(f"{name} must be a whole number from 1 to {MAX_HEAD_DIM}, not {value!r}")
    return operator.index(value)
