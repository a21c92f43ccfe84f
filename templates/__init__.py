"""Kernel text, in a folder for each op. `hip/` has the headers that every HIP kernel may use."""

from __future__ import annotations

import ast
import functools
import re
from pathlib import Path

import jinja2

_FOLDER = Path(__file__).parent
_JINJA_INCLUDE = re.compile(r'\s*{%- include "([\w/]+)" %}')
_HIP_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_DATA = "data: "
# A template is rendered too seldom to repay the optimiser.
_ENVIRONMENT = jinja2.Environment(undefined=jinja2.StrictUndefined, optimized=False)
_compiled = functools.cache(_ENVIRONMENT.compile)


@functools.cache
def text(path: str) -> str:
    return (_FOLDER / path).read_text(encoding="utf-8")


@functools.cache
def triton_source(name: str, **slots: str) -> str:
    """Return a template with what it includes pasted in, since Inductor's Jinja has no loader.

    To include a slot's name is to include the template that `slots` gives for it.
    """

    def included(match: re.Match[str]) -> str:
        return triton_source(slots.get(match[1], match[1]), **slots).rstrip()

    return _JINJA_INCLUDE.sub(included, text(f"{name}.py.jinja"))


def with_headers(source: str) -> str:
    """Write out each header that HIP source includes, once. A bare name is one of `hip/`."""
    seen: set[str] = set()

    def expand(include: re.Match[str]) -> str:
        path = include[1] if "/" in include[1] else f"hip/{include[1]}"
        if path in seen:
            return ""
        seen.add(path)
        return _HIP_INCLUDE.sub(expand, text(path)) + "\n"

    return _HIP_INCLUDE.sub(expand, source)


def with_data(source: str, **data: object) -> str:
    """Give a template some variables. They are a part of its text, and so of its name and keys."""
    return f"{_DATA}{data!r}\n{source}"


@functools.cache
def parsed(source: str) -> jinja2.Template:
    """Templates that differ only in their data share the work of parsing."""
    data, _, rest = source.removeprefix(_DATA).partition("\n")
    data, source = (data, rest) if source.startswith(_DATA) else ("{}", source)
    variables = _ENVIRONMENT.make_globals(ast.literal_eval(data))
    return jinja2.Template.from_code(_ENVIRONMENT, _compiled(source), variables)
