"""Something that is wrong with a machine, and how to put it right."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Literal

GET_ROCM_TORCH = "install PyTorch for ROCm as https://pytorch.org/get-started/locally/ describes"
ON_WINDOWS = sys.platform == "win32"


def unset(*variables: str) -> str:
    """The command that removes them, in the system's usual shell."""
    if ON_WINDOWS:
        return f"`Remove-Item {', '.join(f'Env:{name}' for name in variables)}`"
    return f"`unset {' '.join(variables)}`"


@dataclass(frozen=True)
class Finding:
    trap: str  # docs/guide/troubleshooting.md lists them
    severity: Literal["error", "warning"]  # an error keeps compiled code from running, or right
    problem: str
    fix: str
