"""Take over every call of `compile_fx`, where a stock `torch.compile` and AOTInductor both end.

This imports nothing of torch's. It waits until the program does, so it serves inside
`import torch`, and Inductor still reads the variables that a script sets after that line.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from inductor_rocm.compat import private_api

_COMPILE_FX = "torch._inductor.compile_fx"

_is_direct: ContextVar[bool] = ContextVar("is_direct", default=False)


@dataclass(frozen=True)
class CompileCall:
    """One call of `compile_fx`."""

    function: Callable[..., Any]  # as torch has it
    module: Any
    inputs: Sequence[Any]
    patches: Mapping[str, Any]  # to Inductor's configuration
    others: Mapping[str, Any]  # its remaining arguments, by name

    def stock(self) -> Any:
        """Make the call as it was meant."""
        return self.function(self.module, self.inputs, config_patches=self.patches, **self.others)


Handler = Callable[[CompileCall], Any]
_handler: Handler | None = None


@contextlib.contextmanager
def direct() -> Iterator[None]:
    """Leave `compile_fx` as it is for this thread. It calls itself, and so do we."""
    token = _is_direct.set(True)
    try:
        yield
    finally:
        _is_direct.reset(token)


def divert(handler: Handler | None) -> None:
    """Send each call to `handler` from now on. None gives `compile_fx` its own code back."""
    global _handler
    _handler = handler
    if handler or _COMPILE_FX in sys.modules:
        _once_imported(_COMPILE_FX, _update)


def before_tracing(prepare: Callable[[], object]) -> None:
    """Call `prepare` whenever Dynamo is given a backend, which is before it traces for that one."""

    def wrap(eval_frame: Any) -> None:
        stock = eval_frame.get_compiler_fn

        @functools.wraps(stock)
        def get_compiler_fn(*args: Any, **kwargs: Any) -> Any:
            prepare()
            return stock(*args, **kwargs)

        eval_frame.get_compiler_fn = get_compiler_fn

    _once_imported("torch._dynamo.eval_frame", wrap)


def forget_compiled_code() -> None:
    """Or Dynamo would reuse what was compiled the other way. Captured graphs are left alive."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def _once_imported(name: str, change: Callable[[Any], None]) -> None:
    import wrapt  # a compile that names our backend has no need of it

    wrapt.register_post_import_hook(private_api.named()(change), name)


def _update(module: Any) -> None:
    """Give the function new code, since callers may have imported it under any name already."""
    function = module.compile_fx
    is_diverted = function.__code__ is _forward.__code__
    if is_diverted and _handler is None:
        stock = vars(function).pop("__wrapped__")
        function.__code__, function.__kwdefaults__ = stock.__code__, stock.__kwdefaults__
    elif _handler and not is_diverted:
        if function.__closure__:
            raise private_api.lacking(f"{_COMPILE_FX}.compile_fx to be a plain function")
        stock = types.FunctionType(
            function.__code__, function.__globals__, argdefs=function.__defaults__
        )
        stock.__kwdefaults__ = function.__kwdefaults__
        stock.__annotations__ = function.__annotations__
        function.__wrapped__ = stock  # for `inspect` too
        function.__kwdefaults__ = {"_call": functools.partial(_call, stock)}
        function.__code__ = _forward.__code__


def _forward(*args: Any, _call: Callable[..., Any], **kwargs: Any) -> Any:
    return _call(*args, **kwargs)


def _call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_direct.get() or (handler := _handler) is None:
        return stock(*args, **kwargs)
    signature = inspect.signature(stock)
    others = signature.bind(*args, **kwargs).arguments
    module, inputs = map(others.pop, list(signature.parameters)[:2])
    patches = others.pop("config_patches", None) or {}
    with direct():
        return handler(CompileCall(stock, module, inputs, patches, others))
