"""A torch.compile backend for AMD GPUs.

`torch.compile(model, backend="inductor_rocm")` needs no import. The public names are `explain`,
`Report`, `dequantize_gguf`, the `errors` module and `heuristics`; every other module is private.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, `heuristics` and `templates` lie beside this package. Installing moves them inside.
_package = Path(__file__).parent
if not (_package / "heuristics").is_dir():
    __path__.append(str(_package.parent))

if TYPE_CHECKING:
    from inductor_rocm.ops.gemm.packed.gguf import dequantize_gguf
    from inductor_rocm.tools.explain.explain import explain
    from inductor_rocm.tools.explain.model import Report

__all__ = ["Report", "dequantize_gguf", "explain"]
_MODULES = {
    "dequantize_gguf": ".ops.gemm.packed.gguf",
    "Report": ".tools.explain.model",
    "explain": ".tools.explain.explain",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the heuristics and the command line start without torch.
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
