"""Inductor writes a generated module in the locale's encoding, with paths in its comments.

On Windows that is a code page, which may lack a letter of the user's name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import codecache

from inductor_rocm.compat.inductor_fixes.scope import corrects
from inductor_rocm.support import code_page


@corrects(codecache, "write")
def _write(stock: Callable[..., Any], content: str | bytes, *args: Any, **kwargs: Any) -> Any:
    text = code_page.writable(content) if isinstance(content, str) else content
    return stock(text, *args, **kwargs)
