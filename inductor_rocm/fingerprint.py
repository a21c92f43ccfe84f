"""What, besides the graph itself, decides the code that is generated for it."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

import inductor_rocm
from inductor_rocm import heuristics, templates

# Triton's and the BLAS libraries' switches are matched by prefix, so that new ones count too.
_CODEGEN_PREFIXES = ("TRITON_", "AMDGCN_", "HIPBLASLT_", "ROCBLAS_", "TORCH_BLAS_", "PTXAS_")
_CODEGEN_NAMES = frozenset(
    {
        "DISABLE_ADDMM_CUDA_LT",
        "DISABLE_ADDMM_HIP_LT",
        "DISABLE_LLVM_OPT",
        "DISABLE_MMA_V3",
        "DISABLE_PTXAS_OPT",
        "HSA_OVERRIDE_GFX_VERSION",
        "OPTIMIZE_EPILOGUE",
        "PYTORCH_TUNABLEOP_ENABLED",
    }
)
# Places and logging, which differ between machines, and which Inductor sets as it goes.
_INERT_WORDS = frozenset({"CACHE", "DIR", "DUMP", "HOME", "LOG", "PATH", "PRINT"})


def codegen_environment() -> dict[str, str]:
    """The environment variables that change which instructions a GEMM runs."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name in _CODEGEN_NAMES
        or (name.startswith(_CODEGEN_PREFIXES) and _INERT_WORDS.isdisjoint(name.split("_")))
    }


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def source_digest() -> str:
    """A digest of this package, so that no graph from another version of it is reused."""
    folders = {
        Path(str(package.__file__)).parent for package in (inductor_rocm, heuristics, templates)
    }
    kinds = ("*.py", "*.jinja", "*.h")
    files = {file for folder in folders for kind in kinds for file in folder.rglob(kind)}
    return digest(*sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))
