"""Hooks into Inductor's process-wide tables.

Each is installed once and passes straight through unless the calling thread is inside one of our
compiles. Swapping entries in and out would expose them to a stock compile on another thread.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch._inductor.lowering import constrain_to_fx_strides, lowerings, make_fallback
from torch._inductor.virtualized import V

T = TypeVar("T")

_OUR_NAMESPACE = "inductor_rocm"

# Called with Inductor's own lowering of the op, and then the op's arguments.
Lowering = Callable[..., Any]

_lowerings: ContextVar[tuple[Mapping[Any, Lowering], ...]] = ContextVar("lowerings", default=())


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Return a new op, whose lowering gets the operands in whatever layout Inductor has them."""
    tags = [torch.Tag.flexible_layout]
    op = torch.library.custom_op(f"{_OUR_NAMESPACE}::{name}", function, mutates_args=(), tags=tags)
    op.register_fake(fake)
    return getattr(getattr(torch.ops, _OUR_NAMESPACE), name).default


@contextlib.contextmanager
def lowerings_in_force(ours: Mapping[Any, Lowering]) -> Iterator[None]:
    """Scopes nest: an inner scope's lowering is given the outer one's in place of Inductor's."""
    unknown = [op for op in ours if op not in lowerings]
    for op in unknown:
        if op.namespace == _OUR_NAMESPACE:
            make_fallback(op, constrain_to_fx_strides, warn=False)
        else:
            lowerings[op] = _Unknown(op)
    for op in ours:
        if not isinstance(lowerings[op], _Dispatch):
            lowerings[op] = _Dispatch(op, lowerings[op])
    try:
        with holding(_lowerings, (*_lowerings.get(), ours)):
            yield
    finally:
        for op in unknown:
            if isinstance(stock_lowering(op), _Unknown):
                del lowerings[op]


def stock_lowering(op: Any) -> Callable[..., Any]:
    lowering = lowerings[op]
    return lowering.stock if isinstance(lowering, _Dispatch) else lowering


class _Dispatch:
    def __init__(self, op: Any, stock: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self._op, self.stock = op, stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lowering = self.stock
        for table in _lowerings.get():
            if self._op in table:
                lowering = functools.partial(table[self._op], lowering)
        return lowering(*args, **kwargs)


class _Unknown:
    """Holds the place of an op that Inductor has no lowering for until it first meets the op."""

    def __init__(self, op: Any) -> None:
        self._op = op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dispatch: Any = lowerings.pop(self._op)
        try:
            return V.graph.call_function(self._op, args, kwargs)
        finally:
            dispatch.stock = lowerings.get(self._op, self)
            lowerings[self._op] = dispatch
