"""What, besides the graph itself, decides the code that is generated for it."""

from __future__ import annotations

import functools
import hashlib
import importlib.resources
import os
from pathlib import Path

from inductor_rocm.support.environment import changes_kernels, public_value

_BESIDE = ("heuristics", "templates")  # in a checkout, these lie outside the package's folder


def codegen_environment() -> dict[str, str]:
    """The environment variables that change which instructions a GEMM runs.

    A value that is not a known switch's may be a secret, so only its digest is given.
    """
    return {
        name: public_value(name, value)
        for name, value in sorted(os.environ.items())
        if changes_kernels(name)
    }


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def source_digest() -> str:
    """A digest of this package, so that no graph from another version of it is reused."""
    beside = (importlib.resources.files(f"inductor_rocm.{name}") for name in _BESIDE)
    folders = {Path(__file__).parent.parent, *(Path(str(folder)) for folder in beside)}
    kinds = (".py", ".jinja", ".h")
    files = {file for folder in folders for file in folder.rglob("*") if file.suffix in kinds}
    return digest(*sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))
