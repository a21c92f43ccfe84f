"""Build a Triton kernel from source text for a named chip. Needs neither torch nor a GPU."""

from __future__ import annotations

import hashlib
import linecache
import re
import sys
import threading
import types
from dataclasses import dataclass, field
from typing import Any

_defining = threading.Lock()  # equal sources share a name in `sys.modules`


@dataclass(frozen=True)
class TritonSpec:
    """All that Triton needs to build a kernel. It is plain data, so a worker can be sent it."""

    source: str  # defines `kernel`
    signature: dict[str, str]
    aligned: list[str]  # the pointers that are multiples of 16
    within_2gib: list[str]  # the pointers that AMD's buffer instructions may address
    options: dict[str, int]
    backend: str
    arch: str
    wave_size: int
    stored: Stored | None = field(default=None, compare=False, repr=False)

    def build(self) -> Any:
        """Return Triton's compiled kernel. Its disk cache makes a second build, anywhere, quick."""
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, CompiledKernel

        from inductor_rocm.compat.triton_fixes.base import Origin
        from inductor_rocm.compat.triton_fixes.front_end import corrected

        function = _define(self.source)
        if self.backend == "hip":
            function = corrected(function, Origin(pins_products="PIN_RESULT" in self.source))
        attributes: dict[tuple[int], list[list[Any]]] = {}
        for index, name in enumerate(self.signature):
            if name in self.aligned:
                attributes.setdefault((index,), []).append(["tt.divisibility", 16])
            if name in self.within_2gib:
                attributes.setdefault((index,), []).append(["tt.pointer_range", 32])
        source = ASTSource(function, self.signature, {}, attributes)
        if self.stored:
            return CompiledKernel(source, self.stored.files, self.stored.key)
        arch = self.arch if self.backend == "hip" else int(self.arch.removeprefix("sm_"))
        return triton.compile(
            source,
            target=GPUTarget(self.backend, arch, self.wave_size),
            # As Inductor builds a template. From 3.10 on, Triton fuses no multiply-add unasked.
            options={"enable_fp_fusion": True, **self.options, "sanitize_overflow": False},
        )

    def resources(self) -> Resources:
        return resources(self.build())

    def store(self) -> Stored:
        binary = self.build()
        return Stored(**vars(resources(binary)), key=binary.hash, files=binary.metadata_group)

    def prepare_launcher(self) -> None:
        """Triton 3.6 runs a C compiler for each new signature. This needs the GPU's driver."""
        from triton.runtime import driver

        binary = self.build()
        driver.active.launcher_cls(binary.src, binary.metadata)


@dataclass(frozen=True)
class Resources:
    """What a built kernel uses. PTX has no registers until it is loaded, so they may be unknown."""

    lds_bytes: int
    vgprs: int | None
    spills: int | None


@dataclass(frozen=True)
class Stored(Resources):
    """Where Triton's cache has a kernel.

    Another process may well compute another key for it. Inductor changes Triton's assembler as it
    goes, for one, and each process remembers the version that it saw first.
    """

    key: str = field(repr=False)
    files: dict[str, str] = field(repr=False)


def resources(binary: Any) -> Resources:
    if "amdgcn" not in binary.asm:
        loaded = getattr(binary, "n_regs", None), getattr(binary, "n_spills", None)
        return Resources(binary.metadata.shared, *loaded)
    metadata = dict(
        re.findall(r"^\s+\.(vgpr\w*_count):\s+(\d+)$", binary.asm["amdgcn"], re.MULTILINE)
    )
    vgprs, spills = int(metadata["vgpr_count"]), int(metadata["vgpr_spill_count"])
    return Resources(binary.metadata.shared, vgprs, spills)


def _define(source: str) -> Any:
    """Run `source` and return its `kernel`. Triton reads the text back through `linecache`."""
    module = types.ModuleType(f"inductor_rocm_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    filename = f"<{module.__name__}>"
    with _defining:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        sys.modules[module.__name__] = module
        try:
            exec(compile(source, filename, "exec"), vars(module))
        finally:
            del sys.modules[module.__name__], linecache.cache[filename]
    return module.kernel


def warm_up() -> str:
    """Pay Triton's start-up costs: importing it, and hashing its own files for its cache keys."""
    from triton.runtime.cache import triton_key

    return triton_key()


def warm_up_worker(digest: str) -> None:
    """Take what `warm_up` gave the parent. Triton's files have hundreds of megabytes."""
    from triton.runtime import cache

    cache.triton_key = lambda: digest


def load_driver() -> None:
    """In an empty cache, this runs a C compiler."""
    from triton.runtime import driver

    _ = driver.active.utils


def version() -> str:
    import triton

    return triton.__version__
