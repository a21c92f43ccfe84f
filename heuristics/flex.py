"""Configs for Inductor's FlexAttention templates, from the ranking of our own.

A config is a dict of FlexAttention's `kernel_options`.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inductor_rocm.heuristics.attention.problem import AttentionShape
from inductor_rocm.heuristics.attention.ranking import RankedAttention, attention_ranking
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.support.quantities import power_of_two

FlexConfig = dict[str, Any]

_QUERY_BLOCKS = ("BLOCK_M", "BLOCK_M1", "BLOCK_M2")
_KEY_BLOCKS = ("BLOCK_N", "BLOCK_N1", "BLOCK_N2")
_SHARED_BY_CHOICES = ("BLOCK_M", "SPLIT_KV")  # in decoding, where they size the outputs
_MEASURED_HEADS = {64, 128}
_RUNGS = 4
_LIGHTER = 0.9  # a rung has at most this share of the registers of the one above


@dataclass(frozen=True, kw_only=True)
class FlexProblem(AttentionShape):
    kernel: str  # "forward", "backward" or "decode"
    kv_heads: int
    value_dim: int
    mask_block: tuple[int, int]  # the BlockMask's, in queries and keys
    pinned: Mapping[str, Any]  # the user's kernel options for this kernel


class _Offer(NamedTuple):
    config: FlexConfig
    vgprs: float
    lds_bytes: int


def flex_configs(
    target: Target, problem: FlexProblem, triton: str | None = None
) -> list[FlexConfig]:
    """Return the best config, and then ever lighter ones. None of them overrides the user.

    A `score_mod` takes registers and LDS that the model cannot know of, so only the compiler can
    say how far down the list to go. The list is empty if nothing suits the options and the mask.
    """
    by_changes = defaultdict(list)
    for offer in itertools.chain(_measured(target, problem), _offers(target, problem, triton)):
        config = {name: problem.pinned.get(name, value) for name, value in offer.config.items()}
        if _is_valid(config, problem):
            changes = sum(config[name] != value for name, value in offer.config.items())
            by_changes[changes].append(offer._replace(config=config))
    if not by_changes:
        return []
    offers = by_changes[min(by_changes)]  # what the model says of the others no longer holds
    if problem.kernel == "decode":
        shared = {name: offers[0].config[name] for name in _SHARED_BY_CHOICES}
        offers = [offer._replace(config=offer.config | shared) for offer in offers]
    return _ladder(offers)


def _ladder(offers: list[_Offer]) -> list[FlexConfig]:
    rungs = offers[:1]
    for offer in offers:
        is_lighter = offer.vgprs <= _LIGHTER * rungs[-1].vgprs
        if is_lighter and offer.lds_bytes <= rungs[-1].lds_bytes and len(rungs) < _RUNGS:
            rungs.append(offer)
    rungs.append(min(offers, key=lambda offer: (offer.lds_bytes, offer.vgprs)))
    return list({tuple(rung.config.values()): rung.config for rung in rungs}.values())


def _is_valid(config: FlexConfig, problem: FlexProblem) -> bool:
    """A tile may not straddle the mask's blocks, and the templates have rules of their own."""
    multiples = [
        (size, config[name])
        for size, names in zip(problem.mask_block, (_QUERY_BLOCKS, _KEY_BLOCKS), strict=True)
        for name in names
        if name in config
    ]
    if problem.kernel == "backward":
        multiples += [
            (config["BLOCK_N1"], config["BLOCK_M1"]),
            (config["BLOCK_M2"], config["BLOCK_N2"]),
        ]
    elif problem.kernel == "decode":
        multiples.append((config["BLOCK_M"], problem.heads // problem.kv_heads))
    return all(
        isinstance(part, int) and part > 0 and whole % part == 0 for whole, part in multiples
    )


def _measured(target: Target, problem: FlexProblem) -> Iterator[_Offer]:
    """A config that won on the chip itself comes before the model's."""
    chip = target.chip
    heads = {power_of_two(problem.head_dim), power_of_two(problem.value_dim)}
    is_covered = problem.dtype in ("fp16", "bf16") and heads <= _MEASURED_HEADS
    if problem.kernel != "backward" or not (
        chip.flex_backward and chip.tuned_stages and is_covered
    ):
        return
    rows, step, warps, stages = chip.flex_backward
    if min(problem.seqlen_q, problem.seqlen_k) >= rows:
        blocks = {"BLOCK_M1": step, "BLOCK_N1": rows, "BLOCK_M2": rows, "BLOCK_N2": step}
        config = {**blocks, "num_warps": warps, "num_stages": stages}
        yield _Offer(config, math.inf, chip.lds_per_workgroup)  # so the model's best is next


def _offers(target: Target, problem: FlexProblem, triton: str | None) -> Iterator[_Offer]:
    # These templates hold a head in one part.
    head_dim, value_dim = power_of_two(problem.head_dim), power_of_two(problem.value_dim)

    def ranked(kernel: str) -> list[RankedAttention]:
        call = replace(problem, kernel=kernel, head_dim=head_dim, value_dim=value_dim)
        return attention_ranking(target, call, triton, takes_slices=False)

    if problem.kernel == "backward":
        for dkdv, dq in _pairs(ranked("dkdv"), ranked("dq")):
            blocks = {"BLOCK_M1": dkdv.config.block_m, "BLOCK_N1": dkdv.config.block_n}
            blocks |= {"BLOCK_M2": dq.config.block_m, "BLOCK_N2": dq.config.block_n}
            yield _offer(blocks, dkdv, dq)
        return
    for each in ranked(problem.kernel):
        if each.config.key_parts > 1:  # without that, the kernel would race
            continue
        blocks = {"BLOCK_M": each.config.block_m, "BLOCK_N": each.config.block_n}
        splits = {"SPLIT_KV": each.config.splits} if problem.kernel == "decode" else {}
        yield _offer(blocks | splits, each)


def _pairs(
    dkdv: list[RankedAttention], dq: list[RankedAttention]
) -> list[tuple[RankedAttention, RankedAttention]]:
    """The backward template is both of our kernels in one, so they share their waves and stages."""
    pairs = [
        (a, b)
        for a, b in itertools.product(dkdv, dq)
        if (a.config.num_warps, a.config.num_stages) == (b.config.num_warps, b.config.num_stages)
    ]
    return sorted(pairs, key=lambda pair: sum(each.estimate.clocks for each in pair))


def _offer(blocks: Mapping[str, int], *parts: RankedAttention) -> _Offer:
    configs = [part.config for part in parts]
    config = {**blocks, "num_warps": configs[0].num_warps, "num_stages": configs[0].num_stages}
    hints = {
        "matrix_instr_nonkdim": max(each.matrix_instr_nonkdim for each in configs),
        "waves_per_eu": min(each.waves_per_eu for each in configs),
    }
    return _Offer(
        config | {name: value for name, value in hints.items() if value},
        max(part.shape.footprint.vgprs for part in parts),
        max(part.shape.footprint.lds_bytes for part in parts),
    )
