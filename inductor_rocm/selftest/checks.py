"""What is checked: a small model for each template, and for each form that changes its code.

Each size is given twice: for a GPU, where it is worth timing, and for the emulator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.verify import tolerance
from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics.flex import FlexProblem, flex_configs
from inductor_rocm.heuristics.targets import Target

T = TypeVar("T")
Demand = Callable[[Mapping[str, int]], bool]  # of a kernel's config

_FLEX_BLOCK = 128


class Skip(Exception):
    """The kernel does not exist for this chip, or cannot run here."""


@dataclass(frozen=True)
class Place:
    target: Target
    emulated: bool

    def pick(self, on_gpu: T, emulated: T) -> T:
        return emulated if self.emulated else on_gpu


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    inputs: Sequence[Any]  # on the CPU
    tolerance: float  # relative to each output's largest value
    demands: Mapping[str, Demand] = field(default_factory=dict)  # some kernel must meet each
    reference: Callable[..., Any] | None = None  # if `function` does not take float64
    library: Callable[..., Any] | None = None  # if eager has a faster way than `function`
    trains: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class Check:
    make: Callable[[Place], Case]
    sources: tuple[str, ...]  # the files of `templates` from which kernels must be launched
    kernels: str  # the option

    @property
    def needs_hip(self) -> bool:
        return self.kernels != "triton"


def _randn(*size: int, dtype: str = "fp16") -> torch.Tensor:
    return torch.randn(size).to(STORAGE[dtype].torch)


def _int8(*size: int) -> torch.Tensor:
    return torch.randint(-128, 128, size, dtype=torch.int8)


def _layer(m: int, n: int, k: int, dtype: str = "fp16", **settings: Any) -> Case:
    inputs = _randn(m, k, dtype=dtype), _randn(n, k, dtype=dtype), _randn(n, dtype=dtype)
    allowed = tolerance("tf32" if settings.get("tf32") else dtype, k)
    return Case(lambda x, w, bias: F.linear(x, w, bias).relu(), inputs, allowed, **settings)


def _gemm(dtype: str, place: Place) -> Case:
    return _layer(*place.pick((2048, 2048, 2048), (70, 72, 104)), dtype)


def _gemm_ragged(place: Place) -> Case:
    return _layer(*place.pick((1001, 2008, 1032), (37, 65, 77)), "bf16")


def _gemm_tf32(place: Place) -> Case:
    if "tf32" not in place.target.chip.matrix_dtypes:
        raise Skip("the chip has no tf32 instructions")
    return _layer(*place.pick((2048, 2048, 2048), (70, 72, 104)), "fp32", tf32=True)


def _gemm_batched(place: Place) -> Case:
    batch, m, n, k = place.pick((32, 512, 512, 256), (3, 40, 48, 72))
    inputs = _randn(batch, k, m, dtype="bf16").mT, _randn(batch, k, n, dtype="bf16")
    return Case(torch.bmm, inputs, tolerance("bf16", k))


def _gemm_one_row(place: Place) -> Case:
    return _layer(1, *place.pick((4096, 4096), (72, 264)))


def _gemm_split(place: Place) -> Case:
    demands = {"splits K": lambda config: config.get("split_k", 1) > 1}
    return _layer(16, 32, place.pick(65536, 8192), demands=demands)


def _gemm_siblings(place: Place) -> Case:
    k, widths = place.pick((1024, (1024, 256, 256)), (128, (64, 32, 32)))
    return Case(
        lambda x, *weights: [F.linear(x, weight) for weight in weights],
        [_randn(16, k), *(_randn(n, k) for n in widths)],
        tolerance("fp16", k),
        {"computes three products": lambda config: config.get("siblings") == 2},
    )


def _gemm_int8(place: Place) -> Case:
    m, n, k = place.pick((2048, 2048, 2048), (40, 72, 136))
    inputs = _int8(m, k), _int8(n, k).T
    return Case(torch._int_mm, inputs, 0.0, reference=lambda a, b: a.double() @ b.double())


def _gemm_fp8(place: Place) -> Case:
    chip = place.target.chip
    if chip.backend == "cuda" and not chip.fp8_family:
        raise Skip("Triton has no fp8 for this chip")
    dtype = "e4m3fnuz" if chip.fp8_family == "fnuz" else "e4m3"
    m, n, k = place.pick((2048, 2048, 2048), (48, 80, 144))
    scales = torch.tensor(0.5), torch.tensor(0.375)
    return Case(
        functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16),
        [_randn(m, k, dtype=dtype), _randn(n, k, dtype=dtype).T, *scales],
        tolerance("fp8", k),
        reference=lambda a, b, scale_a, scale_b: a @ b * scale_a * scale_b,
    )


def _gemm_int8_weights(place: Place) -> Case:
    n, k = place.pick((4096, 4096), (72, 264))
    return Case(
        lambda x, weight, scale: F.linear(x, weight.to(x.dtype)) * scale,
        [_randn(16, k), _int8(n, k), _randn(n) / 64],
        tolerance("fp16", k),
    )


def _with_matrix_unit(make: Callable[[Place], Case], place: Place) -> Case:
    chip = place.target.chip
    if chip.backend != "hip" or not chip.matrix_unit:
        raise Skip("it needs AMD's matrix instructions")
    return make(place)


def _few_rows(place: Place) -> Case:
    return _layer(4, *place.pick((4096, 4096), (72, 264)))


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, *, causal: bool = False
) -> torch.Tensor:
    grouped = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _heads(heads: int, kv_heads: int, queries: int, keys: int, width: int, dtype: str) -> list[Any]:
    sizes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [_randn(1, *size, width, dtype=dtype) for size in sizes]


def _attention_tolerance(dtype: str, inputs: Sequence[torch.Tensor]) -> float:
    return 2 * tolerance(dtype, sum(inputs[1].shape[2:]))  # there are two products in a row


def _attention_causal(trains: bool, place: Place) -> Case:
    inputs = _heads(*place.pick((16, 16, 1024, 1024, 128), (2, 1, 80, 80, 32)), "fp16")
    function = functools.partial(_attend, causal=True)
    return Case(function, inputs, _attention_tolerance("fp16", inputs), trains=trains)


def _attention_masked(place: Place) -> Case:
    heads, queries, keys = place.pick((16, 1000, 1096), (2, 37, 70))
    inputs = _heads(heads, heads, queries, keys, 80, "bf16")
    inputs.append(torch.rand(queries, keys) < 0.7)
    return Case(_attend, inputs, _attention_tolerance("bf16", inputs))


def _attention_decode(place: Place) -> Case:
    inputs = _heads(*place.pick((8, 2, 1, 16384, 128), (4, 1, 1, 2048, 32)), "fp16")
    return Case(_attend, inputs, _attention_tolerance("fp16", inputs))


def _flex(kernel: str, place: Place) -> Case:
    if place.emulated:
        raise Skip("Inductor writes no Triton for it on CPU tensors")
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    causal = kernel != "decode"
    heads, kv_heads, queries, keys = (16, 16, 1024, 1024) if causal else (8, 2, 1, 16384)
    inputs = _heads(heads, kv_heads, queries, keys, 64, "fp16")
    sees = (lambda b, h, m, n: m >= n) if causal else (lambda b, h, m, n: n >= 0)
    mask = create_block_mask(sees, None, None, queries, keys, "cpu", BLOCK_SIZE=_FLEX_BLOCK)
    problem = FlexProblem(
        kernel=kernel,
        batch=1,
        heads=heads,
        kv_heads=kv_heads,
        seqlen_q=queries,
        seqlen_k=keys,
        head_dim=64,
        value_dim=64,
        dtype="fp16",
        mask_block=(_FLEX_BLOCK, _FLEX_BLOCK),
        pinned={},
    )
    offered = [
        {name.lower(): value for name, value in config.items() if name.isupper()}
        for config in flex_configs(place.target, problem, triton_build.version())
    ]

    def fused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: object) -> torch.Tensor:
        return _attend(q, k, v, causal=causal)

    return Case(
        lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask, enable_gqa=True),
        [*inputs, mask],
        _attention_tolerance("fp16", inputs),
        {"has one of our configs": lambda ran: any(c.items() <= ran.items() for c in offered)},
        reference=fused,
        library=fused,
        trains=kernel == "backward",
    )


def _conv(place: Place, *, depthwise: bool = False, transposed: bool = False) -> Case:
    batch, channels, side = place.pick((4, 128, 56), (1, 16, 11))
    groups = channels if depthwise else 1
    sizes = (batch, channels, side, side), (channels, channels // groups, 3, 3)
    x, weight = (_randn(*size).contiguous(memory_format=torch.channels_last) for size in sizes)
    convolve = functools.partial(F.conv_transpose2d, stride=2) if transposed else F.conv2d
    return Case(
        lambda x, weight, bias: convolve(x, weight, bias, padding=1, groups=groups).relu(),
        [x, weight, _randn(channels)],
        tolerance("fp16", weight[0].numel()),
    )


def _embedding_bags(place: Place) -> Case:
    rows, bags, count = place.pick((50_000, 2048, 40_960), (50, 9, 40))
    tables = _randn(rows, 128), _randn(rows, 64), _randn(rows, 20)
    offsets = torch.randint(count, (bags,)).sort().values
    offsets[0] = 0

    def pool(indices: torch.Tensor, offsets: torch.Tensor, *tables: torch.Tensor) -> list[Any]:
        pairs = zip(tables, ("sum", "mean", "max"), strict=True)
        return [F.embedding_bag(indices, table, offsets, mode=mode) for table, mode in pairs]

    inputs = [torch.randint(rows, (count,)), offsets, *tables]
    return Case(pool, inputs, tolerance("fp16", count // bags))


def _fused_pointwise(place: Place) -> Case:
    size = place.pick((2048, 4096), (9, 100))
    inputs = _randn(*size), _randn(*size), _randn(size[1])
    return Case(lambda a, b, c: F.silu(a) * b + c.tanh(), inputs, tolerance("fp16", 1))


def _fused_reductions(place: Place) -> Case:
    def reduce(x: torch.Tensor) -> list[torch.Tensor]:
        return [F.layer_norm(x, x.shape[1:]), x.softmax(1), x.sum(0)]

    size = place.pick((2048, 4096), (20, 300))
    return Case(reduce, [_randn(*size, dtype="bf16")], tolerance("bf16", max(size)))


def _fused_scatter(place: Place) -> Case:
    rows, count, width = place.pick((1000, 16384, 256), (5, 40, 24))
    total, terms = _randn(rows, width, dtype="fp32"), _randn(count, width, dtype="fp32")
    inputs = total, torch.randint(rows, (count,)), terms
    return Case(lambda t, at, x: t.index_add(0, at, x), inputs, tolerance("fp32", count // rows))


def _fused_random(place: Place) -> Case:
    """Eager draws other numbers, so their moments are compared, to the nearest sixth."""

    def moments(x: torch.Tensor) -> list[torch.Tensor]:
        draws = torch.rand_like(x)
        return [(6 * (draws**power).mean(1)).round() for power in (1, 2)]

    return Case(moments, [torch.zeros(place.pick(2048, 2), 2048)], 0.0)


def _triton(make: Callable[[Place], Case], *templates: str) -> Check:
    return Check(make, tuple(f"{name}.py.jinja" for name in templates), "triton")


def _hip(make: Callable[[Place], Case], *sources: str) -> Check:
    return Check(make, sources, "hip")


_with = functools.partial
_TILED = "gemm.hip.jinja", "gemm.h"

CHECKS: Mapping[str, Check] = {
    "gemm/fp16": _triton(_with(_gemm, "fp16"), "gemm"),
    "gemm/bf16-ragged": _triton(_gemm_ragged, "gemm"),
    "gemm/fp32": _triton(_with(_gemm, "fp32"), "gemm"),
    "gemm/tf32": _triton(_gemm_tf32, "gemm"),
    "gemm/batched": _triton(_gemm_batched, "gemm"),
    "gemm/one-row": _triton(_gemm_one_row, "gemm"),
    "gemm/split-k": _triton(_gemm_split, "gemm"),
    "gemm/siblings": _triton(_gemm_siblings, "gemm"),
    "gemm/int8": _triton(_gemm_int8, "gemm"),
    "gemm/fp8": _triton(_gemm_fp8, "gemm"),
    "gemm/int8-weights": _triton(_gemm_int8_weights, "gemm"),
    "hip-gemm/fp16": _hip(_with(_with_matrix_unit, _with(_gemm, "fp16")), *_TILED),
    "hip-gemm/bf16-batched": _hip(_with(_with_matrix_unit, _gemm_batched), *_TILED),
    "hip-gemm/few-rows": _hip(_few_rows, "gemm.hip.jinja", "few_rows.h"),
    "attention/causal": _triton(_with(_attention_causal, False), "attention"),
    "attention/masked": _triton(_attention_masked, "attention"),
    "attention/decode": _triton(_attention_decode, "attention", "attention_merge"),
    "attention/backward": _triton(_with(_attention_causal, True), "attention_dq", "attention_dkdv"),
    "flex/forward": _triton(_with(_flex, "forward")),
    "flex/decode": _triton(_with(_flex, "decode")),
    "flex/backward": _triton(_with(_flex, "backward")),
    "conv/dense": _triton(_conv, "conv"),
    "conv/depthwise": _triton(_with(_conv, depthwise=True), "conv"),
    "conv/transposed": _triton(_with(_conv, transposed=True), "conv"),
    "embedding-bags": _hip(_embedding_bags, "embedding_bag.hip.jinja"),
    "hip-fuser/pointwise": _hip(_fused_pointwise, "math.h"),
    "hip-fuser/reductions": _hip(_fused_reductions, "reduce.h"),
    "hip-fuser/scatter": _hip(_fused_scatter, "atomic.h", "check.h"),
    "hip-fuser/random": _hip(_fused_random, "random.h"),
}
