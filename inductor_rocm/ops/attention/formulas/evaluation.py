"""Compute a formula in plain PyTorch, for some of the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from inductor_rocm.ops.attention.formulas.formula import ONE, Formula
from inductor_rocm.ops.attention.formulas.terms import BOOL, FAR, FLOAT, INT, NO_BIAS, TRUE, Term
from inductor_rocm.tuning.dtypes import STORAGE

_DTYPES = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float32}
_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    "and": lambda *args: functools.reduce(torch.logical_and, args),
    "or": lambda *args: functools.reduce(torch.logical_or, args),
    "not": torch.logical_not,
    "not_positive": lambda x: x <= 0,
    "saturated": lambda x: x.clamp(-FAR, FAR),
    "is_zero": lambda x: x == 0,
    "float": Tensor.float,
    "floordiv": lambda a, b: a.div(b.where(b != 0, 1), rounding_mode="floor"),
    "mod": lambda a, b: a.remainder(b.where(b != 0, 1)),
}


class Evaluation:
    """`positions` has the indices along "b", "h", "m" and "n", which broadcast to the scores."""

    def __init__(self, positions: Mapping[str, Tensor], leaves: Sequence[Tensor]) -> None:
        self._positions, self._leaves = positions, leaves
        self._device = next(iter(positions.values())).device
        self._known: dict[Term, Tensor] = {}

    def __call__(self, term: Term) -> Tensor:
        if term not in self._known:
            self._known[term] = self._compute(term, [*map(self, term.args)])
        return self._known[term]

    def scores(self, formula: Formula, capped: Tensor) -> Tensor:
        """Apply `keep` and `bias`. A key that minus infinity hides may hold anything."""
        _, keep, bias, is_finite = formula.sight
        keep, bias = (formula.keep, formula.bias) if is_finite else (keep, bias)
        scores = capped if keep == TRUE else capped.where(self(keep), 0)
        scores = scores if bias == NO_BIAS else scores + self(bias)
        visible = TRUE if is_finite else formula.sight.visible
        return scores if visible == TRUE else scores.where(self(visible), -math.inf)

    def restored(self, stored: Tensor, factor: Term, dtype: torch.dtype) -> Tensor:
        """Keys or values as the queries' dtype holds them."""
        return stored.to(dtype) if factor == ONE else (stored.float() * self(factor)).to(dtype)

    def _compute(self, term: Term, args: list[Tensor]) -> Tensor:
        if term.is_constant:
            return torch.full((), term.value, dtype=_DTYPES[term.kind], device=self._device)
        if term.op == "axis":
            return self._positions[term.value]
        if term.op == "load":
            return self._load(self._leaves[term.value[0]], args).to(_DTYPES[term.kind])
        if term.op == "sum":
            return sum((f * x for f, x in zip(term.value[1:], args, strict=True)), term.value[0])
        if term.op in ("wrap", "round"):
            return args[0].to(STORAGE[term.value].torch).to(_DTYPES[term.kind])
        return (_FUNCTIONS.get(term.op) or getattr(torch, term.op))(*args)

    def _load(self, leaf: Tensor, indices: list[Tensor]) -> Tensor:
        if not indices:
            return leaf.reshape(()).to(self._device)
        pairs = [*zip(indices, leaf.shape, strict=True)]
        inside = functools.reduce(torch.logical_and, ((i >= 0) & (i < n) for i, n in pairs))
        values = leaf[tuple(i.clamp(0, n - 1).to(leaf.device) for i, n in pairs)].to(self._device)
        return values.where(inside, values.new_zeros(()))


def capped(scores: Tensor, cap: float) -> Tensor:
    return cap * (scores / cap).tanh() if cap else scores
