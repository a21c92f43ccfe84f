"""torch and Triton are not install requirements, since pip would replace a ROCm build of either."""

from __future__ import annotations

import importlib
import re
import sys
import warnings
from collections.abc import Mapping
from importlib import metadata

from inductor_rocm.errors import MissingDependency, UntestedVersionWarning

# The releases that the test suite has passed on, oldest first. Nothing older can work.
TESTED: Mapping[str, tuple[str, ...]] = {
    "torch": ("2.11", "2.14", "2.16"),
    "triton": ("3.6", "3.8", "3.9"),
}

TRITON = "triton-windows" if sys.platform == "win32" else "triton"  # its name on PyPI

_ROCM_INSTALL = "reinstall PyTorch for ROCm as https://pytorch.org/get-started/locally/ describes"
_warned: set[str] = set()


def is_tested(name: str, version: str) -> bool:
    """`name` is "torch" or "triton", and `version` is as they give it: "2.14.1+rocm7.2"."""
    return parse_version(version) in map(parse_version, TESTED[name])


def installed_version(name: str) -> str | None:
    """Ask the module, since ROCm's Triton is installed under another name."""
    try:
        return str(importlib.import_module(name).__version__)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def distribution_version(name: str) -> str | None:
    """Ask pip's records, which imports nothing."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def parse_version(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text or "")[:2]))


def require_torch() -> None:
    fix = f"For an AMD GPU, {_ROCM_INSTALL}. Without one, run `pip install 'torch>=2.11' {TRITON}`."
    _require("torch", fix)


def require_triton() -> None:
    import torch

    # ROCm's PyTorch brings a Triton of its own, which the one on PyPI would overwrite.
    is_rocms = torch.version.hip and sys.platform != "win32"
    fix = f"To get the one that matches, {_ROCM_INSTALL}."
    _require("triton", fix if is_rocms else f"Run `pip install '{TRITON}>=3.6'`.")


def _require(name: str, fix: str) -> None:
    oldest = TESTED[name][0]
    need = f"inductor_rocm needs {name} {oldest} or later"
    if (version := installed_version(name)) is None:
        raise MissingDependency(f"{need}, and it is not installed. {fix}")
    if parse_version(version) < parse_version(oldest):
        raise MissingDependency(f"{need}, and found {version}. {fix}")
    # Python's own filter forgets whenever anyone changes the filters, as every compile does.
    if not is_tested(name, version) and name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"inductor_rocm has not been tested with {name} {version}, only with "
            f"{', '.join(TESTED[name])}. It may well work: `inductor-rocm selftest` checks.",
            UntestedVersionWarning,
            stacklevel=3,
        )
