"""Stand in for `scaled_dot_product_attention` while AOTAutograd traces, and ask what it would do.

A pass over Dynamo's graph would miss the calls inside `nn.MultiheadAttention`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

from inductor_rocm.compat.hooks import holding

aten = torch.ops.aten

_OP = aten.scaled_dot_product_attention.default
# The names appear in the tuning cache's keys.
_FUSED = {
    aten._scaled_dot_product_flash_attention.default: "flash",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "flash",
    aten._scaled_dot_product_efficient_attention.default: "efficient",
    aten._scaled_dot_product_cudnn_attention.default: "cudnn",
}
_VARIABLES = ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "TORCH_ROCM_FA_PREFER_CK")

stock = functools.partial(_OP._op_dk, DispatchKey.CompositeImplicitAutograd)


class SdpaCall(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    # What the model had spelled out, and PyTorch's kernels may need spelled out again:
    repeats_heads: bool = False  # `enable_gqa` stands for copies of each KV head
    has_triangle: bool = False  # `is_causal` stands for a part of the mask

    def spelled_out(self) -> SdpaCall:
        call = self._replace(repeats_heads=False, has_triangle=False)
        if self.repeats_heads:
            count = self.query.size(-3) // self.key.size(-3)
            key, value = (x.repeat_interleave(count, dim=-3) for x in (self.key, self.value))
            call = call._replace(key=key, value=value, enable_gqa=False)
        if self.has_triangle and self.attn_mask is not None:
            seen = self.attn_mask.new_ones(self.query.size(-2), self.key.size(-2)).tril()
            call = call._replace(attn_mask=self.attn_mask & seen, is_causal=False)
        return call

    def run(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        return function(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

    def stock(self) -> torch.Tensor:
        return self.spelled_out().run(stock)


class FusedKernel(NamedTuple):
    """One of PyTorch's fused kernels, and what must be spelled out for it."""

    name: str
    repeats_heads: bool = False
    has_triangle: bool = False

    @classmethod
    def named(cls, text: str) -> FusedKernel | None:
        """Undo `str`. A custom op can take it only as text."""
        return cls(text.partition("+")[0], "+repeat" in text, "+tril" in text) if text else None

    def __str__(self) -> str:
        return self.name + "+repeat" * self.repeats_heads + "+tril" * self.has_triangle

    def run(self, call: SdpaCall) -> torch.Tensor:
        """No other kernel may stand in."""
        call = call._replace(repeats_heads=self.repeats_heads, has_triangle=self.has_triangle)
        with sdpa_kernel(getattr(SDPBackend, f"{self.name.upper()}_ATTENTION")):
            return call.stock()


Override = Callable[[SdpaCall], torch.Tensor]
_override: ContextVar[Override | None] = ContextVar("sdpa_override", default=None)


def overriding(override: Override) -> contextlib.AbstractContextManager[object]:
    _install()
    return holding(_override, override)


def with_plain_softmax(*, checks_inputs: bool = False) -> contextlib.AbstractContextManager[object]:
    """In this scope, each call's result goes through `as_softmax_gives`."""
    inner = _override.get() or SdpaCall.stock
    return overriding(lambda call: as_softmax_gives(inner(call), call, checks_inputs))


def as_softmax_gives(out: torch.Tensor, call: SdpaCall, checks_inputs: bool) -> torch.Tensor:
    """Give NaN to a query whose every score is -inf, as `softmax` does. This op would give zeros.

    A mask may hide every key. With `checks_inputs`, an infinite query or key may be the cause too:
    a score is finite only if both are, so no score has to be stored to find such a row.
    """
    call, needs = call.spelled_out(), []
    if (mask := call.attn_mask) is not None:
        seen = mask if mask.dtype == torch.bool else mask != -math.inf
        needs.append(seen.any(-1, keepdim=True))
    if checks_inputs:
        queries, keys = (x.isfinite().all(-1, keepdim=True) for x in (call.query, call.key))
        needs += [queries, keys.any(-2, keepdim=True)]
    if not needs or is_empty(call.key):
        return out
    has_a_score = functools.reduce(torch.logical_and, needs)
    return out * torch.where(has_a_score, 1.0, math.nan).to(out.dtype)


@functools.cache
def _install() -> None:
    """Only tracing uses Python's dispatcher, so eager calls never come this way."""

    def dispatch(*args: Any, **kwargs: Any) -> torch.Tensor:
        override, call = _override.get(), SdpaCall(*args, **kwargs)
        return override(call) if override and is_fake(call.query) else call.stock()

    def before_transforms(*args: Any, **kwargs: Any) -> torch.Tensor:
        """An `autograd.Function` works inside `torch.func` only if it is applied from here."""
        if _override.get() is None:
            return _OP._op_dk(DispatchKey.FuncTorchDynamicLayerFrontMode, *args, **kwargs)
        tensors = filter(torch.is_tensor, args)
        if not any(map(torch._C._functorch.is_batchedtensor, tensors)):  # `vmap` skips autocast
            args = tuple(map(autocast, args))
        return dispatch(*args, **kwargs)

    _OP.py_impl(DispatchKey.CompositeImplicitAutograd)(dispatch)
    _OP.py_impl(DispatchKey.FuncTorchDynamicLayerFrontMode)(before_transforms)


without_autocast = torch._C._DisableAutocast


def autocast(x: Any) -> Any:
    is_cast = torch.is_tensor(x) and x.is_floating_point() and x.dtype != torch.float64
    if is_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


class _Watching(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def run(call: SdpaCall) -> tuple[str, torch.Tensor]:
    """Return the fused kernel that PyTorch uses, or "" if none, and its output."""
    with _Watching() as watching:
        output = call.stock()
    return next((_FUSED[op] for op in watching.ops if op in _FUSED), ""), output


def dry_run(call: SdpaCall) -> tuple[str, torch.Tensor]:
    """The same, but nothing is added to the trace."""

    def fresh(x: torch.Tensor) -> torch.Tensor:
        fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return fake.requires_grad_(x.requires_grad)

    mode = detect_fake_mode([call.query])
    assert mode is not None
    with (
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        torch._C.DisableTorchFunction(),
        mode,
    ):
        copy = SdpaCall(*(fresh(x) if torch.is_tensor(x) else x for x in call))  # type: ignore[arg-type]
        with torch._C._AutoDispatchBelowAutograd():
            return run(copy)


def switches() -> tuple[object, ...]:
    """The settings that change which kernel PyTorch uses."""
    cuda = torch.backends.cuda
    enabled = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    preferred = torch._C._get_sdp_priority_order(), str(torch._C._get_rocm_fa_preferred_backend())
    return enabled, preferred, *map(os.getenv, _VARIABLES)


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Let `torch.func` work inside a custom op, where the dispatcher has switched it off."""
    autocast = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
    with torch.inference_mode(False):
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, autocast):
            yield


def has_subclass(call: SdpaCall) -> bool:
    return any(map(is_traceable_wrapper_subclass, call[:4]))


def is_view_of_dense(tensor: torch.Tensor) -> bool:
    base = tensor._base
    return base is not None and all(hint(stride) for stride in base.stride())


def is_empty(*tensors: torch.Tensor) -> bool:
    return any(guard_or_false(size == 0) for tensor in tensors for size in tensor.shape)


def hint(number: int | torch.SymInt) -> int | None:
    """A size's value in this trace, or None if it depends on data. Asking adds no guard."""
    value = number if isinstance(number, int) else number.node.hint
    return None if value is None else int(value)
