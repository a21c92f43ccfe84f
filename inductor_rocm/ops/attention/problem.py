"""Attention as the tuner sees it. Strides are left out, since the lowering evens them out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inductor_rocm.compat import triton_build
from inductor_rocm.compat.sdpa import FusedKernel
from inductor_rocm.heuristics import AttentionConfig, rank_attention
from inductor_rocm.heuristics.attention.problem import MAX_HEAD_DIM
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.attention.formulas import bounds, terms
from inductor_rocm.ops.attention.formulas.formula import PLAIN, Formula
from inductor_rocm.ops.attention.formulas.terms import NO_BIAS, TRUE, Term
from inductor_rocm.ops.attention.reference import Softmax, reference
from inductor_rocm.ops.attention.skipping import BAND, SPAN_FIELDS, STRETCH, Survey, survey_for
from inductor_rocm.support.fingerprint import digest
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.launch import as_inductor_builds
from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where
from inductor_rocm.tuning.tensors import (
    ALIGNMENT_BYTES,
    Dim,
    Tensor,
    contiguous_strides,
    product_of,
)

AXES = (0, 1, 2, 3)  # batch, head, position and width
TUNED_DROPOUT = 0.125  # stands in for any rate, as all take the same time

_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS = 16, 128
# A length that varies is often traced short, and a config for that would be slow ever after.
_LEAST_DYNAMIC_LENGTH, _LEAST_DYNAMIC_CACHE = 512, 2048
_SHORT_KEYS = 512


@dataclass(frozen=True)
class Mask:
    dtype: str  # a key of STORAGE
    varies: tuple[bool, ...]  # along the batch, the heads, the queries and the keys
    alignment: int  # of its rows, in bytes
    gradient: bool = False

    def __str__(self) -> str:
        axes = "".join(name for name, varies in zip("bhqk", self.varies, strict=True) if varies)
        return f"{self.dtype}:{axes}/{self.alignment}" + "+grad" * self.gradient


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """One kernel of one call of `scaled_dot_product_attention`."""

    kernel: str = "forward"  # or "decode", "dq" or "dkdv"
    dtype: str  # "fp16", "bf16", "fp32" or "tf32"
    batch: Dim
    heads: Dim
    queries: Dim
    keys: Dim
    head_dim: int
    value_dim: int
    group: int = 1  # the heads that share their keys and values
    causal: bool = False
    mask: Mask | None = None
    dropout: float = 0.0
    formula: Formula = PLAIN
    leaves: tuple[Tensor, ...] = ()  # that the formula reads
    sinks: str | None = None  # their dtype
    cache: tuple[str, str] | None = None  # the keys' and the values' dtypes, if either is a byte
    trains: bool = False
    rival: FusedKernel | None = None  # PyTorch's own for the call, if it has one and may use it
    # These hardly change the time, so tuning leaves them out.
    scale: float | None = None
    axes: tuple[int, ...] = AXES  # of the output, from the outermost in memory

    def kernels(self) -> tuple[AttentionProblem, ...]:
        """The problems of the whole call, given its forward one as it was traced."""
        queries = _at_least(self.queries, _LEAST_DYNAMIC_LENGTH)
        forward = replace(self, queries=queries, keys=_at_least(self.keys, _LEAST_DYNAMIC_LENGTH))
        if self.trains:
            plain = replace(forward, mask=self.mask and replace(self.mask, gradient=False))
            return plain, replace(forward, kernel="dq"), replace(plain, kernel="dkdv", rival=None)
        is_short = queries.value <= min(_MOST_DECODED_QUERIES, _MOST_DECODED_ROWS // self.group)
        if is_short and not self.causal and not self.dropout:
            forward = replace(
                self, kernel="decode", keys=_at_least(self.keys, _LEAST_DYNAMIC_CACHE)
            )
        # This is a cache, of which a mask may hide nearly all. No timing would show that.
        is_cache = forward.survey and self.queries.value < self.keys.value and not self.causal
        return (replace(forward, rival=None) if is_cache else forward,)

    @property
    def position(self) -> Term:
        """What a workgroup walks along."""
        return terms.QUERY if self.kernel == "dkdv" else terms.KEY

    @property
    def survey(self) -> Survey | None:
        """A stored mask is worth reading twice if it is long, and all heads share it."""
        element, is_wanted = None, False
        if mask := self.mask:
            axes = zip("bhmn", mask.varies, strict=True)
            at = [terms.axis(name) if varies else terms.ZERO for name, varies in axes]
            element = terms.load(len(self.leaves), mask.dtype, at)
            is_long = self.keys.dynamic or self.keys.value > _SHORT_KEYS
            is_wanted = mask.varies[3] and not mask.varies[1] and is_long
        return survey_for(self.formula, element, self.causal, self.position, is_wanted)

    @property
    def is_triangular(self) -> bool:
        """Whether later queries see more keys, from the first key on."""
        first, last, _ = bounds.solve(self.formula.sight.visible, terms.KEY)
        return self.causal or (first is None and last is not None and "m" in last.axes)

    @property
    def is_biased(self) -> bool:
        _, keep, bias, is_finite = self.formula.sight
        return self.mask_kind == "additive" or is_finite or (keep, bias) != (TRUE, NO_BIAS)

    @property
    def stored(self) -> str:
        return "fp32" if self.dtype == "tf32" else self.dtype

    @property
    def mask_kind(self) -> str | None:
        if self.mask is None:
            return None
        return "bool" if self.mask.dtype == "bool" else "additive"

    @property
    def rows(self) -> Dim:
        """The queries that are cut into tiles together."""
        return product_of((self.queries, Dim(self.group if self.kernel == "decode" else 1)))

    @property
    def kv_heads(self) -> Dim:
        value, divisor = self.heads.value, self.heads.divisor
        return Dim(value // self.group, divisor and divisor // math.gcd(divisor, self.group))

    @property
    def stat_planes(self) -> int:
        """The numbers that the backward pass needs of each query's softmax.

        Usually that is the logarithm of its sum. Where that would lose digits that count, it is the
        largest score and 1 over the sum: in fp32, and under a mask, which may shift a row by 10^38.
        """
        return self.trains * (2 if self.is_biased or self.stored == "fp32" else 1)

    @property
    def is_backward(self) -> bool:
        return self.kernel in ("dq", "dkdv")

    @property
    def scales_early(self) -> bool:
        """Otherwise the scores stay unscaled until the exponent, which keeps their order."""
        return (
            self.is_biased or bool(self.formula.cap) or (self.scale is not None and self.scale <= 0)
        )

    @property
    def softmax(self) -> Softmax:
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        peak_scale = 1.0 if self.scales_early else scale
        return Softmax(self.causal, scale, self.dropout, peak_scale, self.formula)

    @property
    def outputs(self) -> Sequence[str]:
        forward = ["result", *["stats"] * self.trains]
        by_query = ["dq", "delta", *["dsinks"] * bool(self.sinks)]
        return {"dq": by_query, "dkdv": ["dk", "dv"]}.get(self.kernel, forward)

    @property
    def tolerance(self) -> float:
        count = max(self.queries.value, self.keys.value) + self.head_dim
        return 2 * verify.tolerance(self.dtype, count)  # there are two matmuls in a row

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        return reference(tensors, output, where, self.softmax)

    def sample_counts(self, output: str, rank: int) -> Sequence[int]:
        """Whole rows, of the first and the last heads."""
        rows = [2, 2, 8]
        return [2, *rows] if output == "stats" else [*rows, MAX_HEAD_DIM][:rank]

    @property
    def flops(self) -> int:
        queries, keys = self.queries.value, self.keys.value
        diagonal = min(queries, keys)
        triangle = queries * diagonal - diagonal * (diagonal - 1) // 2
        pairs = triangle if self.causal else queries * keys
        if self.formula.sight.visible != TRUE:  # the least that it may be
            pairs = queries
        wide = {"dq": (2, 1), "dkdv": (2, 2)}.get(self.kernel, (1, 1))
        per_pair = 2 * (wide[0] * self.head_dim + wide[1] * self.value_dim)
        return self.batch.value * self.heads.value * pairs * per_pair

    def tensors(self) -> dict[str, Tensor]:
        """The kernel's tensors, by name."""
        by_query = (self.batch, self.heads, self.queries)
        by_key = (self.batch, self.kv_heads, self.keys)
        widths = Dim(self.head_dim), Dim(self.value_dim)
        q, out = (Tensor.dense((*by_query, width), self.stored) for width in widths)
        k, v = (Tensor.dense((*by_key, width), self.stored) for width in widths)
        if self.cache:
            k, v = replace(k, dtype=self.cache[0]), replace(v, dtype=self.cache[1])
        tensors = {"q": q, "k": k, "v": v} | ({} if self.kernel == "dkdv" else {"result": out})
        if self.is_backward:
            tensors |= {"dout": out, "delta": Tensor.dense(by_query, "fp32")}
            tensors |= {"dq": q} if self.kernel == "dq" else {"dk": k, "dv": v}
        if self.trains:
            tensors["stats"] = Tensor.dense((Dim(self.stat_planes), *by_query), "fp32")
        if self.dropout:
            tensors["seed"] = Tensor.dense((Dim(1),), "int64")
        if self.sinks and self.kernel != "dkdv":
            tensors["sinks"] = Tensor.dense((*by_query, Dim(1)), self.sinks)
            tensors |= {"dsinks": tensors["delta"]} if self.kernel == "dq" else {}
        tensors |= {f"leaf{number}": leaf for number, leaf in enumerate(self.leaves)}
        tensors |= self._surveyed(survey) if (survey := self.survey) else {}
        if mask := self.mask:
            tensors["mask"] = self._broadcast(mask, _row_stride(mask, self.keys))
            if mask.gradient:
                tensors["dmask"] = self._broadcast(replace(mask, dtype="fp32"), self.keys)
        return tensors

    def _surveyed(self, survey: Survey) -> dict[str, Tensor]:
        sizes = {"b": self.batch, "h": self.heads}
        leading = [size if name in survey.axes else Dim(1) for name, size in sizes.items()]
        rows, length = (self.queries, self.keys)[:: -1 if self.kernel == "dkdv" else 1]
        leading.append(_parts_of(rows, BAND))
        tensors = {"spans": Tensor.dense((*leading, Dim(SPAN_FIELDS)), "int32")}
        if survey.has_gaps:
            tensors["seen"] = Tensor.dense((*leading, _parts_of(length, STRETCH)), "int8")
        return tensors

    def _broadcast(self, mask: Mask, row_stride: Dim) -> Tensor:
        shape = (self.batch, self.heads, self.queries, self.keys)
        axes = list(zip((*shape[:3], row_stride), mask.varies, strict=True))
        strides = contiguous_strides(tuple(size if varies else Dim(1) for size, varies in axes))
        strides = tuple(s if v else Dim(0) for s, v in zip(strides, mask.varies, strict=True))
        return Tensor(shape, strides, mask.dtype)

    def ranked(self, target: Target) -> list[AttentionConfig]:
        """The configs that can serve it on `target`, best first."""
        ranked = rank_attention(
            target,
            batch=self.batch.value,
            heads=self.heads.value,
            kv_heads=self.kv_heads.value,
            seqlen_q=self.queries.value,
            seqlen_k=self.keys.value,
            head_dim=self.head_dim,
            value_dim=self.value_dim,
            dtype=self.dtype,
            causal=self.causal or (self.is_triangular and self.queries == self.keys),
            mask=self.mask_kind,
            dropout=bool(self.dropout),
            kernel=self.kernel,
            triton=triton_build.version(),
        )
        return as_inductor_builds(ranked)

    def __str__(self) -> str:
        formula = replace(self.formula, gives_nan=False)  # which takes no time
        leaves = [[*map(str, leaf.shape)] for leaf in self.leaves]
        sizes = (self.batch, self.heads, self.queries, self.keys, self.head_dim, self.value_dim)
        notes = {
            f"group={self.group}": self.group > 1,
            "causal": self.causal,
            f"mask={self.mask}": self.mask,
            "dropout": self.dropout,
            f"formula={digest(str(formula), leaves)[:8]}": formula != PLAIN,
            f"sinks={self.sinks}": self.sinks,
            f"cache={','.join(self.cache or ())}": self.cache,
            "training": self.trains,
            f"rival={self.rival}": self.rival,
        }
        words = [f"attention_{self.kernel}", self.dtype, "x".join(map(str, sizes))]
        return " ".join(words + [word for word, applies in notes.items() if applies])


def _at_least(length: Dim, least: int) -> Dim:
    return replace(length, value=max(length.value, least)) if length.dynamic else length


def _parts_of(length: Dim, part: int) -> Dim:
    return Dim(-(-length.value // part), 1 if length.dynamic else None)


def _row_stride(mask: Mask, keys: Dim) -> Dim:
    """The least stride that holds the keys and has just the mask's alignment."""
    step = mask.alignment // STORAGE[mask.dtype].torch.itemsize
    steps = -(-keys.value // step) | (mask.alignment < ALIGNMENT_BYTES)
    return Dim(steps * step, step if keys.dynamic else None)
