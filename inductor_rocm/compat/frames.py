"""Tell which backend Dynamo is tracing a frame for. It does not call that one until the end."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import convert_frame, symbolic_convert

Backend = tuple[str | None, Mapping[str, Any]]  # its name, and the options of `torch.compile`
FrameScope = Callable[[str | None, Mapping[str, Any]], contextlib.AbstractContextManager[object]]


def around_tracing(scope: FrameScope) -> None:
    """Enter one whenever Dynamo compiles a frame, for any backend."""
    stock = convert_frame._compile
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        compiler = signature.bind(*args, **kwargs).arguments["compiler_fn"]
        with scope(*_backend_of(compiler)):
            return stock(*args, **kwargs)

    convert_frame._compile = compile_frame


def current_backend() -> Backend | None:
    """None unless Dynamo is tracing on this thread."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return None if tracer is None else _backend_of(tracer.output.compiler_fn)


def _backend_of(compiler: object) -> Backend:
    """Under DDP, Dynamo's function is a method of the optimizer that splits the graph."""
    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)
    wrapper, options = getattr(compiler, "_torchdynamo_orig_backend", compiler), None
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        options = wrapper.config
    elif isinstance(wrapper, torch._TorchCompileWrapper):
        options = wrapper.kwargs.get("options")
    return getattr(compiler, "_compiler_name", None), options or {}
