"""torch and Triton are not install requirements, since pip would replace a ROCm build of either."""

from __future__ import annotations

import importlib
import re

from inductor_rocm.errors import MissingDependency

_ROCM_INSTALL = "reinstall PyTorch for ROCm as https://pytorch.org/get-started/locally/ describes"


def require_torch() -> None:
    _require(
        "torch",
        (2, 11),
        f"For an AMD GPU, {_ROCM_INSTALL}. Without one, run `pip install 'torch>=2.11' triton`.",
    )


def require_triton() -> None:
    import torch

    # ROCm's PyTorch brings a Triton of its own, which the one on PyPI would overwrite.
    fix = f"To get the one that matches, {_ROCM_INSTALL}."
    _require("triton", (3, 6), fix if torch.version.hip else "Run `pip install 'triton>=3.6'`.")


def _require(name: str, least: tuple[int, int], fix: str) -> None:
    need = "inductor_rocm needs {} {}.{} or later".format(name, *least)
    try:
        version = importlib.import_module(name).__version__
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise MissingDependency(f"{need}, and it is not installed. {fix}") from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
        raise MissingDependency(f"{need}, and found {version}. {fix}")
