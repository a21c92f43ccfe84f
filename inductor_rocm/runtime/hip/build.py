"""Build a kernel, or take it from the disk."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import zipfile
import zlib
from concurrent.futures import Executor, Future
from pathlib import Path

from inductor_rocm.cache.files import write_atomically
from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.runtime.hip.binary import AMD_FLAGS, NVIDIA_FLAGS, Binary, Compiler
from inductor_rocm.runtime.hip.source import KernelSource

_FORMAT = 1

_under_way: dict[tuple[int, Path], Future[Binary]] = {}  # a forked process has none of the threads


@dataclasses.dataclass(frozen=True)
class HipSpec:
    """All that it takes to build a kernel. It is plain data, so a worker can be sent it."""

    source: KernelSource
    arch: str
    compiler: Compiler
    folder: Path  # keeps the source and the code object; processes may share it

    def start(self, threads: Executor) -> None:
        """Build it meanwhile. `build` then waits for that, and tries again if it failed."""
        key = os.getpid(), (stem := self._stem())
        if key not in _under_way and not stem.with_suffix(".zip").exists():
            with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
                _under_way[key] = build = threads.submit(self._build, stem)
                build.add_done_callback(lambda _: _under_way.pop(key, None))

    def build(self) -> Binary:
        if started := _under_way.get((os.getpid(), stem := self._stem())):
            with contextlib.suppress(Exception):
                return started.result()
        return self._build(stem)

    def _stem(self) -> Path:
        text = self.source.standalone
        inputs = (_FORMAT, text, self.arch, self.compiler.identity, AMD_FLAGS, NVIDIA_FLAGS)
        return self.folder.absolute() / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def _build(self, stem: Path) -> Binary:
        stored, path = stem.with_suffix(".zip"), stem.with_suffix(".hip")
        # A zip file has checksums, so a damaged one is built again and never reaches the driver.
        with contextlib.suppress(OSError, EOFError, KeyError, zipfile.BadZipFile, zlib.error):
            return _read(stored)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.source.standalone.encode())
        binary = self.compiler.compile(path, self.arch)
        write_atomically(stored, _archive(binary))
        return binary

    def resources(self) -> Resources:
        binary = self.build()
        return Resources(binary.lds_bytes, binary.vgprs, binary.spills)


def _read(path: Path) -> Binary:
    with zipfile.ZipFile(path) as archive:
        return Binary(code=archive.read("code"), **json.loads(archive.read("facts.json")))


def _archive(binary: Binary) -> bytes:
    facts = dataclasses.asdict(binary)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("code", facts.pop("code"))
        archive.writestr("facts.json", json.dumps(facts))
    return content.getvalue()
