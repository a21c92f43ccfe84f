"""FlexAttention keeps Inductor's templates, and gets its configs from our heuristics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.compat import flex, ir, settings, triton_build
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.errors import KernelDoesNotFit
from inductor_rocm.heuristics.attention.problem import MAX_HEAD_DIM
from inductor_rocm.heuristics.flex import FlexProblem, flex_configs
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.check import Check
from inductor_rocm.ops.flex.checks import CHECKS
from inductor_rocm.ops.op import Op
from inductor_rocm.tuning.selection import Selector

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_GROWN_CACHE = 8192  # keys; a length that varies is first seen while the cache is short


class FlexAttention(Op):
    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return {op: functools.partial(_lower, selector, op) for op in (flex.FORWARD, flex.BACKWARD)}

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return CHECKS


def _lower(selector: Selector, op: Any, stock: Callable[..., Any], *args: Any) -> Any:
    call = flex.FlexCall(op, args)
    device = call.operands[0].get_device()
    target = selector.target(device)
    kernel = call.kernel() if target else None
    if target is None or kernel is None or flex.user_chooses(kernel):
        return stock(*args)
    problem = _problem(call, kernel, target)
    configs = flex_configs(target, problem, triton_build.version()) if problem else []
    if not configs:  # if the options are at fault, Inductor's error says how
        return flex.lower_untimed(stock, call)
    return flex.lower_with(stock, call, kernel, configs, functools.partial(_first_fit, target))


def _problem(call: flex.FlexCall, kernel: str, target: Target) -> FlexProblem | None:
    """Return None for a call that the model does not cover."""
    query, _, value = call.operands
    batch, heads, seqlen_q, head_dim = map(ir.hint, query.get_size())
    _, kv_heads, seqlen_k, value_dim = map(ir.hint, value.get_size())
    dtype = _DTYPES.get(query.get_dtype())
    if dtype is None or max(head_dim, value_dim) > MAX_HEAD_DIM:
        return None
    if not (head_dim and value_dim and kv_heads) or heads % kv_heads:
        return None
    if dtype == "fp32" and target.chip.backend == "cuda" and settings.tf32_allowed():
        dtype = "tf32"  # which Inductor never uses on ROCm
    if kernel == "decode" and not ir.is_constant(value.get_size()[2]):
        seqlen_k = max(seqlen_k, _GROWN_CACHE)
    return FlexProblem(
        kernel=kernel,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        seqlen_q=seqlen_q,
        seqlen_k=seqlen_k,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=dtype,
        mask_block=call.mask_block(),
        pinned=call.pinned(),
    )


def _first_fit(target: Target, builds: Sequence[Callable[[], triton_build.Resources]]) -> int:
    """The first kernel that fits LDS and does not spill, or else the one that spills least."""
    spills, sizes, limit = {}, [], target.chip.lds_per_workgroup
    for index, build in enumerate(builds):
        used = build()
        sizes.append(used.lds_bytes)
        if used.lds_bytes <= limit:
            if not used.spills:
                return index
            spills[index] = used.spills
    if not spills:
        raise KernelDoesNotFit(
            f"FlexAttention needs at least {min(sizes)} bytes of LDS here, and {target.product} "
            f"has {limit}. Leave block sizes and `num_stages` out of `kernel_options`, or use a "
            "smaller head or a 16-bit dtype."
        )
    return min(spills, key=spills.__getitem__)
