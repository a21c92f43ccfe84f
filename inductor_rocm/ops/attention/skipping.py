"""How a kernel learns which blocks of scores are hidden, and which need no mask.

Most masks are solved for each row's first and last position, which a kernel computes itself. Any
other mask is surveyed: one small kernel tries it on all scores, once for all layers, and notes
where each band of rows sees something, and where it sees everything.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inductor_rocm.ops.attention.formulas import bounds, printing, terms
from inductor_rocm.ops.attention.formulas.formula import CAUSAL, HIDING, ONE, SHOWING, Formula
from inductor_rocm.ops.attention.formulas.terms import KEY, NO_BIAS, QUERY, TRUE, Term
from inductor_rocm.templates import triton_source
from inductor_rocm.tuning.launch import Arithmetic, TritonTemplate

BAND = 16  # rows; no tile has fewer
STRETCH = 64  # the positions that one entry of the table of gaps stands for
# For each band: the begin and the end of what it sees any of, the same of what it sees all of, and
# whether it meets a query that sees no key. The rest is padding.
SPAN_FIELDS = 8


class Survey(NamedTuple):
    visible: Term
    # If hidden scores are finite: where a key is sure to outweigh them all. A query with no such
    # key attends to the hidden ones, so nothing is skipped for it.
    certain: Term | None
    position: Term  # `KEY` if the rows are queries, and `QUERY` if they are keys
    reads_mask: bool  # the stored one, as the leaf after the formula's own

    @property
    def axes(self) -> frozenset[str]:
        return self.visible.axes | (self.certain or TRUE).axes

    @property
    def has_gaps(self) -> bool:
        return bounds.may_have_gaps(self.visible)

    @property
    def needs_queries(self) -> bool:
        """Whether it reads the survey of the queries, to learn which of them see no key."""
        return self.position == QUERY and self.certain is not None

    def template(self) -> TritonTemplate:
        solved = bounds.solve(self.visible, self.position)
        functions = {"is_visible": self.visible, "is_certain": self.certain or TRUE}
        source = triton_source("attention/survey") + _functions(functions | _ends(solved))
        return TritonTemplate("attention_survey", source, _grid)


@functools.lru_cache(maxsize=256)
def survey_for(
    formula: Formula, mask: Term | None, is_causal: bool, position: Term, is_mask_wanted: bool
) -> Survey | None:
    """`mask` is an element of the stored one. Return None if the kernel can do without."""
    visible, keep, bias, is_finite = formula.sight
    is_added = mask is not None and mask.kind == terms.FLOAT
    mask = terms.where(keep, mask, NO_BIAS) if mask and is_added else mask
    reads_mask = is_mask_wanted or (mask is not None and is_finite)
    is_solved = bounds.solve(visible, position).rest == TRUE
    if is_solved and not reads_mask and not (is_finite and (bias != NO_BIAS or position == QUERY)):
        return None
    if mask is not None and reads_mask:
        is_shown = (
            terms.negated(terms.apply("le", mask, terms.constant(HIDING))) if is_added else mask
        )
        visible = terms.all_of(visible, is_shown)
        bias, is_finite = (terms.apply("add", bias, mask), True) if is_added else (bias, is_finite)
    visible = terms.all_of(visible, CAUSAL if is_causal else TRUE)
    certain = terms.all_of(visible, terms.compared("lt", terms.constant(SHOWING), bias))
    return Survey(visible, certain if is_finite else None, position, reads_mask)


@functools.lru_cache(maxsize=256)
def formula_functions(formula: Formula, position: Term) -> str:
    """What `templates/attention/formula` calls. At an edge, a block may have hidden scores."""
    visible, keep, bias, is_finite = formula.sight
    solved = bounds.solve(visible, position)
    return _functions(
        {
            "inner_keep": keep,
            "inner_bias": bias,
            "edge_keep": formula.keep if is_finite else keep,
            "edge_bias": formula.bias if is_finite else bias,
            "is_visible": solved.rest,
            "key_factor": formula.key_factor,
            "value_factor": formula.value_factor,
            **_ends(solved),
        }
    )


def formula_constants(formula: Formula, position: Term, survey: Survey | None) -> dict[str, Any]:
    visible, keep, bias, is_finite = formula.sight
    solved = bounds.solve(visible, position)
    return {
        "FORMULA": not formula.is_plain,
        "SKIPS": visible != TRUE or survey is not None,
        "SURVEYED": survey is not None,
        "GAPS": survey is not None and survey.has_gaps,
        "MASK_AT_EDGE_ONLY": survey is not None and survey.reads_mask and survey.certain is None,
        "TWO_EDGES": survey is not None or solved.first is not None or is_finite,
        "FINITE": is_finite,
        "HAS_FIRST": solved.first is not None,
        "HAS_REST": solved.rest != TRUE,
        # For an inner block, and for one at an edge:
        "KEEPS": (keep != TRUE, (formula.keep if is_finite else keep) != TRUE),
        "BIASED": (bias != NO_BIAS, is_finite or bias != NO_BIAS),
        "FACTORS": (formula.key_factor != ONE, formula.value_factor != ONE),
        "CAP": formula.cap,
        "GIVES_NAN": formula.gives_nan,
        "BAND": BAND,
        "STRETCH": STRETCH,
    }


def rows_are(position: Term) -> int:
    """The axis of the scores that the rows lie along."""
    return 2 if position == KEY else 3


def _ends(solved: bounds.Bounds) -> dict[str, Term]:
    farthest = terms.constant(2**31 - 2)
    return {"first_position": solved.first or terms.ZERO, "last_position": solved.last or farthest}


def _functions(named: Mapping[str, Term]) -> str:
    return "".join(printing.function(name, [term]) for name, term in named.items()) + "\n"


def _grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    return size[0] * size[1] * size[2], 1, 1
