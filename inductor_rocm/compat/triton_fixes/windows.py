"""Let Triton for Windows keep its cache under a user's name that the code page cannot spell."""

from __future__ import annotations

import os
from typing import Any

from inductor_rocm.support import code_page


def install() -> None:
    """Neither change makes a difference where Triton worked, so both are for the whole process."""
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    stock = FileCacheManager.put

    def put(cache: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Assembly has the source's path in its comments."""
        content = data if isinstance(data, bytes) else code_page.writable(str(data))
        return stock(cache, content, *args, **kwargs)

    FileCacheManager.put = put
    knobs.getenv = lambda name, default=None: os.environ.get(name, default)  # its own gives "?"
