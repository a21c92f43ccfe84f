"""Keep generated kernels clear of Triton's faults, inside our compiles only.

Nearly all corrections are made in Triton's front end (`front_end.py`), where a conversion or a
product looks the same whether a pointwise kernel, an epilogue or a template wrote it. The tuner's
workers use them too, so this module must not import torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys

from inductor_rocm.compat.triton_fixes import windows

if sys.platform == "win32" and importlib.util.find_spec("triton"):
    windows.install()


def while_lowering() -> contextlib.AbstractContextManager[None]:
    """In force while one graph is lowered and its code is generated."""
    from inductor_rocm.compat import hooks
    from inductor_rocm.compat.triton_fixes.fp8_pairs import LOWERINGS

    return hooks.lowerings_in_force(LOWERINGS)
