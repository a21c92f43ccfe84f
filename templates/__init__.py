"""Kernel sources. They are Jinja templates over the hooks of Inductor's `TritonTemplate`."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.cache
def triton_source(name: str) -> str:
    return (Path(__file__).parent / "triton" / f"{name}.py.jinja").read_text(encoding="utf-8")
