"""A 64-bit offset into a tensor that may be over 2 GiB.

Triton 3.8 cuts it to 32 bits for a buffer load if it can prove it small. But its proof multiplies
the offset's bound by the element's bits, and overflows for a loose bound. So if a build has cut
such an offset, we build again without buffer loads.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

from triton import knobs

from inductor_rocm.compat.triton_fixes.base import parsed_module

_ACCESS = re.compile(r"amdg\.buffer_.*?(%[\w.#-]+)\[(%[\w.#-]+)\]")
_CUT = re.compile(r"(%\S+) = arith\.trunci .*xi64")
_MOVED = re.compile(r"(%\S+) = tt\.addptr (%[^,]+),")
_SMALL = re.compile(r"(%\S+): !tt\.ptr<\w+> {[^}]*tt\.pointer_range = 32")

_knob = threading.Lock()  # it is the process's, and kernels are built in threads too


def make_ttgir(stock: Callable[..., Any], module: Any, *args: Any) -> Any:
    with _knob:
        before = str(module)
        built = stock(module, *args)
        if "xi64>" not in before or not _cuts_an_offset(str(built)):
            return built
        again = parsed_module(before, module.context, ".ttir")
        with knobs.amd.scope():
            knobs.amd.use_buffer_ops = False
            return stock(again, *args)


def _cuts_an_offset(text: str) -> bool:
    small, cut = set(_SMALL.findall(text)), set(_CUT.findall(text))
    for moved, pointer in _MOVED.findall(text):
        small |= {moved} if pointer in small else set()
    return any(offset in cut and base not in small for base, offset in _ACCESS.findall(text))
