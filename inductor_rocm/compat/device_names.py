"""Have a function of torch's take the CPU for a GPU, though it tests the device's name itself."""

from __future__ import annotations

import types
from typing import Any

_SWAPPED = {"cpu": "host", "cuda": "cpu"}


def with_cpu_as_gpu(code: types.CodeType) -> types.CodeType:
    """Return the code with its device names swapped, those of its inner functions included.

    For a CPU tensor, `device.type == "cuda"` then holds, and `device.type == "cpu"` does not.
    """
    return code.replace(co_consts=tuple(map(_swapped, code.co_consts)))


def _swapped(constant: Any) -> Any:
    if isinstance(constant, types.CodeType):
        return with_cpu_as_gpu(constant)
    if isinstance(constant, tuple | frozenset):
        return type(constant)(map(_swapped, constant))
    return _SWAPPED.get(constant, constant) if isinstance(constant, str) else constant
