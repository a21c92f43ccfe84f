"""Whether this thread is inside one of our compiles. Outside them, every fix passes through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

Fix = TypeVar("Fix", bound=Callable[..., Any])

in_force: ContextVar[bool] = ContextVar("inductor_fixes", default=False)
FIXES: list[tuple[Any, str, type | None, Callable[..., Any]]] = []


def corrected(stock: Callable[..., Any], fix: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for `stock`, which inside our compiles calls `fix(stock, *arguments)`."""

    @functools.wraps(stock)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return fix(stock, *args, **kwargs) if in_force.get() else stock(*args, **kwargs)

    return dispatch


def corrects(owner: Any, name: str, kind: type | None = None) -> Callable[[Fix], Fix]:
    """Register the fix for a function. `kind` is `staticmethod` or `classmethod`, if it is one."""

    def register(fix: Fix) -> Fix:
        FIXES.append((owner, name, kind, fix))
        return fix

    return register
