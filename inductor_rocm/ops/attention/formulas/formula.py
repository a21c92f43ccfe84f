"""What a call does to its scores besides scaling them, and which scores that hides."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import FALSE, NO_BIAS, TRUE, Term

# A bias of HIDING or less hides a key from each query that has another key with a bias above
# SHOWING. `finfo.min` is that low in every dtype. Scores would have to differ by 40,000 for such a
# key to get any weight.
HIDING, SHOWING = -60_000.0, -20_000.0
ONE = terms.constant(1.0)
CAUSAL = terms.compared("le", terms.KEY, terms.QUERY)
_TERMS = ("keep", "bias", "key_factor", "value_factor")


@dataclass(frozen=True)
class Formula:
    """A score `s`, once scaled, becomes `where(keep, cap * tanh(s / cap) + mask, 0) + bias`.

    `mask` is the call's stored one. Stored keys and values are first multiplied by their factors.
    """

    keep: Term = TRUE
    bias: Term = NO_BIAS
    cap: float = 0.0  # or none
    key_factor: Term = ONE  # here the head is a KV head
    value_factor: Term = ONE
    gives_nan: bool = False  # to a query whose every score is -inf, as `softmax` does

    @classmethod
    @functools.lru_cache(maxsize=256)
    def named(cls, text: str) -> Formula:
        """Undo `str`. A custom op can take it only as text."""
        given = json.loads(text or "{}")
        return cls(**given | {name: Term.of_json(given[name]) for name in given.keys() & _TERMS})

    def __str__(self) -> str:
        fields = {name: getattr(self, name) for name in (*_TERMS, "cap", "gives_nan")}
        changed = [
            f'"{name}":{value.text if name in _TERMS else json.dumps(value)}'
            for name, value in fields.items()
            if value != getattr(PLAIN, name)
        ]
        return "{" + ",".join(changed) + "}" if changed else ""

    @property
    def is_plain(self) -> bool:
        """Whether `scaled_dot_product_attention` computes the same scores."""
        return replace(self, gives_nan=False) == PLAIN

    @property
    def leaves(self) -> list[int]:
        """Those that it reads, in the order in which it first does."""
        loads = (x for name in _TERMS for x in getattr(self, name).walk() if x.op == "load")
        return [*dict.fromkeys(each.value[0] for each in loads)]

    def compact(self) -> Formula:
        """With `leaves` numbered from zero."""
        numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
        changes: dict[str, Any] = {name: getattr(self, name).renumbered(numbers) for name in _TERMS}
        return replace(self, **changes)

    def hiding(self, visible: Term) -> Formula:
        """With the keys that are not `visible` hidden too."""
        hidden = terms.where(visible, NO_BIAS, terms.constant(-math.inf))
        return replace(self, bias=terms.apply("add", self.bias, hidden))

    @functools.cached_property
    def sight(self) -> Sight:
        visible, bias, lows = _split(self.bias)
        certain = terms.conditions(visible)
        keep = terms.all_of(*(each for each in terms.conditions(self.keep) if each not in certain))
        return Sight(visible, keep, bias, any(map(math.isfinite, lows)))


PLAIN = Formula()


class Sight(NamedTuple):
    visible: Term
    # The formula's two terms, for the keys that are visible:
    keep: Term
    bias: Term
    # Whether hidden scores may be finite. A query that sees no key then attends to the hidden ones.
    is_finite: bool


def _split(bias: Term) -> tuple[Term, Term, list[float]]:
    """Where a bias does not hide, what it is there, and the constants that it hides with."""
    if bias.is_constant and bias.value <= HIDING:
        return FALSE, NO_BIAS, [bias.value]
    if bias.op == "round":
        visible, shown, lows = _split(bias.args[0])
        return visible, terms.converted(shown, bias.value), lows
    if bias.op == "mul" and (factor := bias.args[1]).is_constant and factor.value > 0:
        visible, shown, lows = _split(bias.args[0])
        if all(low * factor.value <= HIDING for low in lows):
            return visible, terms.apply("mul", shown, factor), [x * factor.value for x in lows]
    if bias.op not in ("where", "add"):
        return TRUE, bias, []
    (sees_a, a, lows_a), (sees_b, b, lows_b) = map(_split, bias.args[-2:])
    if bias.op == "add":
        return terms.all_of(sees_a, sees_b), terms.apply("add", a, b), lows_a + lows_b
    shown = a if sees_b == FALSE else b if sees_a == FALSE else terms.where(bias.args[0], a, b)
    return terms.where(bias.args[0], sees_a, sees_b), shown, lows_a + lows_b
