"""Complex constants, and tensors that `conj` has marked as conjugated or negated without a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._functorch._aot_autograd.runtime_wrappers import (
    _AnalyzeCustomOpInputOutputMode,
    _FirstInvocationContext,
)
from torch._inductor.lowering import as_strided, fallback_handler

from inductor_rocm.compat.inductor_fixes.scope import corrects

aten = torch.ops.aten


def has_negated_view(inputs: Sequence[Any]) -> bool:
    """Such as `z.conj().imag`. A kernel would read its memory, and so get each sign wrong."""
    return any(torch.is_tensor(each) and each.is_neg() for each in inputs)


class _AliasCheck(_AnalyzeCustomOpInputOutputMode):
    """Under a dispatch mode, the ops that an op calls would ignore the marks."""

    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:
        with (
            _SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
        ):
            return super().__torch_dispatch__(*args, **kwargs)


class _FirstCall(_FirstInvocationContext):
    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        scope = super().__call__()
        return _AliasCheck() if isinstance(scope, _AnalyzeCustomOpInputOutputMode) else scope


@corrects(_FirstInvocationContext, "__init__")
def _with_our_check(stock: Callable[[Any], None], context: Any) -> None:
    """AOTAutograd runs a graph's first call under a mode that checks custom ops for aliases."""
    stock(context)
    context.__class__ = _FirstCall


def _copy_of_constant(stock: Callable[[Any], Any], constant: Any) -> Any:
    """Inductor would generate a kernel for it, and Triton has no complex numbers."""
    if not constant.get_dtype().is_complex:
        return stock(constant)
    # A fallback is traced with a constant's real tensor, but with a fake one for its view.
    view = as_strided(constant, constant.get_size(), constant.get_stride())
    return fallback_handler(aten.clone.default, add_to_fallback_set=False)(view)


LOWERINGS: dict[Any, Callable[..., Any]] = {aten.lift_fresh_copy.default: _copy_of_constant}
