"""Whether this thread is inside one of our compiles. Outside them, every fix passes through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from inductor_rocm.compat import frames

Fix = TypeVar("Fix", bound=Callable[..., Any])

in_force: ContextVar[bool] = ContextVar("inductor_fixes", default=False)
FIXES: list[tuple[Any, str, type | None, Callable[..., Any]]] = []
CLAIMS: list[Callable[[str | None], bool]] = []  # each says whether a backend's name means us


def is_ours() -> bool:
    """Whether this is one of our compiles, or Dynamo is tracing a function for one."""
    backend, _ = frames.current_backend() or (None, {})
    return in_force.get() or any(claim(backend) for claim in CLAIMS)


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
