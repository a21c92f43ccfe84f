"""A torch.compile backend for AMD GPUs.

`torch.compile(model, backend="inductor_rocm")` needs no import. The public names are those in
`__all__`; every other module is private.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, `heuristics` and `templates` lie beside this package. Installing moves them inside.
_package = Path(__file__).parent
if not (_package / "heuristics").is_dir():
    __path__.append(str(_package.parent))

if TYPE_CHECKING:
    from inductor_rocm import errors, heuristics
    from inductor_rocm.ops.gemm.packed.gguf import dequantize_gguf
    from inductor_rocm.switch.control import disable, enable
    from inductor_rocm.tools.explain.explain import explain
    from inductor_rocm.tools.explain.model import Report

__all__ = ["Report", "dequantize_gguf", "disable", "enable", "errors", "explain", "heuristics"]
_MODULES = {
    "dequantize_gguf": ".ops.gemm.packed.gguf",
    "disable": ".switch.control",
    "enable": ".switch.control",
    "Report": ".tools.explain.model",
    "explain": ".tools.explain.explain",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the heuristics and the command line start without torch.
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
