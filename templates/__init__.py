"""Kernel sources. They are Jinja templates over the hooks of Inductor's `TritonTemplate`."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import jinja2

_INCLUDE = re.compile(r'\s*{%- include "(\w+)" %}')


@functools.cache
def triton_source(name: str) -> str:
    """Return a template with what it includes pasted in, since Inductor's Jinja has no loader."""
    text = (Path(__file__).parent / "triton" / f"{name}.py.jinja").read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda include: triton_source(include[1]).rstrip(), text)


@functools.cache
def hip_source(file_name: str) -> str:
    return (Path(__file__).parent / "hip" / file_name).read_text(encoding="utf-8")


@functools.cache
def parsed(source: str) -> jinja2.Template:
    """For rendering outside Inductor."""
    return jinja2.Template(source, undefined=jinja2.StrictUndefined)
