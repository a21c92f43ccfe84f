"""A kernel as text, with what it takes to launch it."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inductor_rocm import templates

HEADERS = Path(templates.__file__).parent / "hip"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class KernelSource:
    """Plain data, so a generated module can spell it out and a worker can be sent it."""

    name: str  # of an `extern "C"` kernel in the text
    parameters: Mapping[str, str]  # in order, with Triton's names for types: "*fp16", "i32"
    threads: int  # in a workgroup
    text: str = field(repr=False)  # it may `#include` the files in templates/hip, and no others
    dynamic_lds_bytes: int = 0
    is_packed: bool = False  # whether the parameters, of 8 bytes each, are the fields of one struct
    template: str | None = None  # these two are for the report
    config: Mapping[str, int] = field(default_factory=dict)

    @property
    def standalone(self) -> str:
        """The text with each header written out, once. This is what the compilers get."""
        seen: set[str] = set()

        def expand(include: re.Match[str]) -> str:
            if include[1] in seen:
                return ""
            seen.add(include[1])
            return _INCLUDE.sub(expand, _header(include[1])) + "\n"

        return _INCLUDE.sub(expand, self.text)


@functools.cache
def _header(name: str) -> str:
    return (HEADERS / name).read_text(encoding="utf-8")
