"""Have Dynamo trace FlexAttention, a model's own Triton kernels and sharded attention to emulate.

All ask for a GPU before any backend is called. So the changes are made once, and pass through
unless the backend that Dynamo is tracing for will emulate.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.attention import flex_attention
from torch.utils import _triton

from inductor_rocm.compat import frames
from inductor_rocm.compat.device_names import with_cpu_as_gpu

# Given a backend's name and the options that `torch.compile` has for it, says whether it emulates.
Claim = Callable[[str | None, Mapping[str, Any]], bool]

_claims: list[Claim] = []


def claim(emulates: Claim) -> None:
    _install()
    _claims.append(emulates)


@functools.cache
def _install() -> None:
    VariableBuilder._wrap = _knowing_kernels(VariableBuilder._wrap)  # type: ignore[method-assign]
    for name in ("_validate_device", "_apply_kernel_options"):
        setattr(flex_attention, name, _as_on_a_gpu(getattr(flex_attention, name)))


@contextlib.contextmanager
def claiming(emulates: Claim = lambda name, options: True) -> Iterator[None]:
    """For a caller that reaches the emulator through a backend of its own."""
    claim(emulates)
    try:
        yield
    finally:
        _claims.remove(emulates)


@torch.compiler.assume_constant_result
def _is_for_the_emulator() -> bool:
    backend = frames.current_backend()
    return backend is not None and any(each(*backend) for each in _claims)


def _knowing_kernels(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrap(builder: VariableBuilder, value: Any) -> Any:
        if str(type(value).__module__).startswith("torch.distributed.") and _is_for_the_emulator():
            _shard_cpu_attention()
        jit = sys.modules.get("triton.runtime.jit")
        if jit and issubclass(type(value), jit.KernelInterface) and _is_for_the_emulator():
            with mock.patch.object(_triton, "has_triton", lambda: True):
                return stock(builder, value)
        return stock(builder, value)

    return wrap


@functools.cache
def _shard_cpu_attention() -> None:
    """`DTensor` has a rule for the fused attention of a GPU, and raises an error for the CPU's."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    @register_sharding(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    def rule(*args: Any, attn_mask: Any = None, **_: Any) -> list[Any]:
        ways = []
        for way in (Replicate(), Shard(0), Shard(1)):
            inputs = [way] * 3 + [None] * len(args[3:])
            if attn_mask is not None:
                axis = getattr(way, "dim", 0) + attn_mask.ndim - 4
                inputs.append(way if axis >= 0 and attn_mask.shape[axis] > 1 else Replicate())
            ways.append(([way, way], inputs))
        return ways


def _as_on_a_gpu(stock: Any) -> Callable[..., Any]:
    """Both of these refuse CPU tensors a backward pass. Dynamo traces through what is returned."""
    virtual = types.FunctionType(
        with_cpu_as_gpu(stock.__code__), stock.__globals__, argdefs=stock.__defaults__
    )

    def choose(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_virtual = query.device.type == "cpu" and _is_for_the_emulator()
        return (virtual if is_virtual else stock)(query, *args, **kwargs)

    return choose
