"""Read the mask and the operands of a call of `scaled_dot_product_attention`.

Hugging Face's models build a whole mask and repeat their KV heads whenever they are compiled.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from inductor_rocm.compat.sdpa import SdpaCall
from inductor_rocm.compat.tape import Tape
from inductor_rocm.ops.attention.formulas import bounds, terms
from inductor_rocm.ops.attention.formulas.formula import CAUSAL, PLAIN, Formula
from inductor_rocm.ops.attention.formulas.terms import BATCH, HEAD, KEY, NO_BIAS, QUERY, TRUE
from inductor_rocm.ops.attention.reading import places, sources
from inductor_rocm.ops.attention.reading.elements import Elements, is_stored
from inductor_rocm.ops.attention.reading.places import Size, Unreadable


class Reading(NamedTuple):
    """A call, and what only our kernels can add to it."""

    call: SdpaCall
    formula: Formula = PLAIN
    leaves: Sequence[torch.Tensor] = ()
    sinks: torch.Tensor | None = None  # one more score for each query, whose value is zero

    @classmethod
    def of(cls, call: SdpaCall, formula: Formula, elements: Elements) -> Reading:
        """`is_causal` stands for the formula where it can."""
        if _is_at_most_causal(formula, call.attn_mask is not None):
            call = call._replace(is_causal=call.is_causal or formula.sight.visible == CAUSAL)
            formula = replace(formula, keep=TRUE, bias=NO_BIAS)
        elif call.is_causal:
            call, formula = call._replace(is_causal=False), formula.hiding(CAUSAL)
        return cls(call, formula.compact(), [elements.leaves[n].tensor for n in formula.leaves])

    @property
    def is_plain(self) -> bool:
        """Whether PyTorch's kernels can compute it from the call alone."""
        is_widened = self.call.key.dtype == self.call.value.dtype == self.call.query.dtype
        return self.formula.is_plain and self.sinks is None and is_widened


def fits_formulas(*sizes: Size) -> bool:
    return all(guard_or_false(size <= terms.MAX_POSITION) for size in sizes)


def read_call(call: SdpaCall, tape: Tape, *, is_ours: bool) -> Reading:
    """Unless our templates can compute it, the reading is plain."""
    q, k, v, mask = call[:4]
    is_usual = q.dim() == k.dim() == v.dim() <= 4 and (mask is None or mask.dim() <= q.dim())
    leading = (x.shape[:-3] if call.enable_gqa else x.shape[:-2] for x in (k, v))
    if not (is_usual and all(_spreads_to(each, q.shape[: len(each)]) for each in leading)):
        return Reading(call)
    elements, formula = Elements(q.device), PLAIN
    sizes = *(1, 1, *q.shape[:-1])[-3:], k.size(-2)
    is_ours = is_ours and (mask is None or fits_formulas(*sizes))
    if mask is not None and _spreads_to(mask.shape, sizes):
        with contextlib.suppress(Unreadable):
            call, formula = _read_mask(call, sizes, tape, elements, is_ours)
    if q.dim() == 4:
        trains = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in call[:4]
        )
        with contextlib.suppress(Unreadable):
            call, formula = _read_cache(call, formula, tape, elements, is_ours and not trains)
    return Reading.of(call, formula, elements)


def _spreads_to(shape: Sequence[Size], whole: Sequence[Size]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return all(places.is_one(size) or statically_known_true(size == full) for size, full in pairs)


def _read_mask(
    call: SdpaCall, sizes: Sequence[Size], tape: Tape, elements: Elements, is_ours: bool
) -> tuple[SdpaCall, Formula]:
    mask = call.attn_mask
    assert mask is not None
    place = [*map(places.along, (BATCH, HEAD, QUERY, KEY), sizes)]
    term = elements.read(tape.value(mask), places.broadcast(place, mask.shape))
    formula = PLAIN.hiding(term) if mask.dtype == torch.bool else Formula(bias=term)
    visible = formula.sight.visible
    rest = terms.all_of(*(each for each in terms.conditions(visible) if each != CAUSAL))
    if _is_at_most_causal(formula, has_mask=False):
        return call._replace(attn_mask=None), formula
    if mask.dtype == torch.bool and rest != visible and "m" not in rest.axes and not call.is_causal:
        # The last query sees every key that a causal mask lets any query see.
        row = _last_along_others(mask, rest)
        return call._replace(attn_mask=row, is_causal=True, has_triangle=True), PLAIN
    is_solved = bounds.solve(visible, KEY).rest != visible
    if is_ours and not is_stored(term) and (is_solved or term.axes >= {"m", "n"}):
        return call._replace(attn_mask=None), formula
    return call._replace(attn_mask=_last_along_others(mask, term)), PLAIN


def _is_at_most_causal(formula: Formula, has_mask: bool) -> bool:
    """Under a causal mask each query sees a key, so a finite fill is as good as minus infinity."""
    visible, keep, bias, is_finite = formula.sight
    return (
        (keep, bias) == (TRUE, NO_BIAS)
        and visible in (TRUE, CAUSAL)
        and not (is_finite and has_mask)
    )


def _last_along_others(mask: torch.Tensor, term: terms.Term) -> torch.Tensor:
    """One slice along each axis that `term` does not depend on."""
    for axis, name in zip(range(-2, -mask.dim() - 1, -1), "mhb", strict=False):
        if name not in term.axes and not places.is_one(mask.size(axis)):
            mask = mask.narrow(axis, mask.size(axis) - 1, 1)
    return mask


def _read_cache(
    call: SdpaCall, formula: Formula, tape: Tape, elements: Elements, takes_bytes: bool
) -> tuple[SdpaCall, Formula]:
    if not all(statically_known_true(x.size(1) == call.key.size(1)) for x in call[1:3]):
        return call, formula
    is_head_for_head = statically_known_true(call.query.size(1) == call.key.size(1))
    found = []
    for tensor in (call.key, call.value):
        group = 1 if is_head_for_head else int(call.query.size(1) // tensor.size(1))
        names = BATCH, terms.quotient(HEAD, terms.constant(group)), *sources.BY_KEY
        place = [*map(places.along, names, tensor.shape)]
        factors = elements if takes_bytes else None
        found.append(sources.keys_or_values(tape.value(tensor), place, False, factors))
    key, value = sources.least_copied(*found)
    repeats = key.group != found[0][0].group
    if not repeats and key.value.dtype == value.value.dtype == call.query.dtype:
        return call, formula
    k, v = (x.tensor().expand(old.size(0), -1, -1, -1) for x, old in zip((key, value), call[1:3]))  # noqa: B905
    flags = {"enable_gqa": True, "repeats_heads": not call.enable_gqa} if repeats else {}
    return (
        call._replace(key=k, value=v, **flags),  # type: ignore[arg-type]
        replace(formula, key_factor=key.factor, value_factor=value.factor),
    )
