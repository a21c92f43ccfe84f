"""Find the vendor's shared libraries: the very ones that PyTorch uses, where it has loaded them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from inductor_rocm.errors import MissingDependency


def rocm_root() -> Path:
    """AMD's installer for Windows sets HIP_PATH."""
    return Path(os.environ.get("ROCM_PATH") or os.environ.get("HIP_PATH") or "/opt/rocm")


def load_library(name: str, *, beside: str, fix: str) -> ctypes.CDLL:
    """Load lib`name`. If it is not in use yet, it is looked for by lib`beside`, which is."""
    problems = []
    for path in _candidates(name, beside):
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            problems.append(str(error))
    raise MissingDependency(f"lib{name} could not be loaded ({problems[0]}). {fix}")


def companion(name: str, library: Path) -> Path | None:
    """The lib`name` that `library` opens: the one in use, and if possible one of its own folder."""
    in_use, beside = _in_use(name), _in_folder(name, library.parent)
    own = [path for path in in_use if path.parent == library.parent.resolve()]
    return next(iter([*own, *beside, *in_use]), None)


def _candidates(name: str, beside: str) -> Iterator[Path | str]:
    yield from _in_use(name)
    for folder in [*(path.parent for path in _in_use(beside)), *_system_folders()]:
        yield from _in_folder(name, folder)
    yield from (f"lib{name}.so.1", f"lib{name}.so")


def _system_folders() -> list[Path]:
    return [rocm_root() / "lib", rocm_root() / "bin"]  # DLLs are kept with the programs


def _in_use(name: str) -> list[Path]:
    with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide them
        return _named(name, (Path(region.path) for region in psutil.Process().memory_maps()))
    return []


def _in_folder(name: str, folder: Path) -> list[Path]:
    return _named(name, folder.glob(f"*{name}*"))


def _named(name: str, paths: Iterable[Path]) -> list[Path]:
    """A DLL has its version in its name: amdhip64_7.dll, hiprtc0702.dll, and just nvcuda.dll."""
    pattern = re.compile(rf"lib{name}\.so(\..*)?|(nv)?{name}[\d_]*\.dll", re.IGNORECASE)
    return sorted(path for path in paths if pattern.fullmatch(path.name))
