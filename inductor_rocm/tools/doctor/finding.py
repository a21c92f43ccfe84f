"""Something that is wrong with a machine, and how to put it right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

GET_ROCM_TORCH = "install PyTorch for ROCm as https://pytorch.org/get-started/locally/ describes"


@dataclass(frozen=True)
class Finding:
    trap: str  # docs/guide/troubleshooting.md lists them
    severity: Literal["error", "warning"]  # an error keeps compiled code from running, or right
    problem: str
    fix: str
