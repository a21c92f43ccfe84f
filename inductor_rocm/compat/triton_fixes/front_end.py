"""Give the corrections to Triton's front end while it reads one of our kernels.

A kernel is marked as its source is imported, so the mark is there in a compile worker and after a
reload too. It is part of the kernel's key in Triton's cache: the same text in a stock compile is
built as ever, and neither is given the other's binary.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPBackend
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import JITFunction

from inductor_rocm.compat.triton_fixes import byte_shuffles, wide_offsets
from inductor_rocm.compat.triton_fixes.atomics import SignedAtomics
from inductor_rocm.compat.triton_fixes.base import Build, Origin
from inductor_rocm.compat.triton_fixes.fp8 import Fp8Conversions, Fp8Operands, Fp8Products, in_fp32
from inductor_rocm.compat.triton_fixes.reductions import HELPERS, widened_reduce, widened_select_one
from inductor_rocm.compat.triton_fixes.wmma import PinnedProducts
from inductor_rocm.heuristics.chips import chip_of
from inductor_rocm.heuristics.stages import triton_release

_MATH_MODULES = ("triton.language.math", "triton.language.extra.hip.libdevice")
_BUILD = "inductor_rocm"  # a key of `codegen_fns`, which the functions of one build share


def corrected(function: Any, origin: Origin) -> Any:
    """Mark a `triton.jit` kernel. Any other kind, such as Gluon's, is left as it is."""
    if type(function) is JITFunction:
        function.__class__, function.origin = _CorrectedFunction, origin
    return function


class _CorrectedFunction(JITFunction):
    origin: Origin

    @property
    def cache_key(self) -> str:
        text = f"{super().cache_key} {self.origin} {_source_digest()}"
        return hashlib.sha256(text.encode()).hexdigest()


class _Semantic(Fp8Conversions, Fp8Operands, Fp8Products, PinnedProducts, SignedAtomics):
    pass


class _Generator(CodeGenerator):
    def call_Function(self, node: Any, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return CodeGenerator.call_Function(self, node, fn, list(args), kwargs)

        module = getattr(fn, "__module__", None)
        if fn is tl.reduce:
            return widened_reduce(self.semantic, call, *args, **kws)
        if module == HELPERS and fn.__name__ == "select_one":
            return widened_select_one(self.semantic, call, *args, **kws)
        if module in _MATH_MODULES:
            return in_fp32(self.semantic, call, *args, **kws)
        return super().call_Function(node, fn, args, kws)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _corrected_stage(stock: Callable[..., Any], fix: Callable[..., Any]) -> Any:
    """A stage of the back end that gives the modules of our kernels, and no others, to `fix`."""

    @functools.wraps(stock)
    def stage(module: Any, *args: Any) -> Any:
        return fix(stock, module, *args) if hasattr(module, "our_build") else stock(module, *args)

    return staticmethod(stage)


def _install() -> None:
    """Triton makes one generator for a kernel, and one for each function that it calls."""
    stock = CodeGenerator.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        shared, function = self.builder.codegen_fns, self.jit_fn
        if isinstance(function, _CorrectedFunction) and (
            chip := chip_of(self.builder.options.arch)
        ):
            shared[_BUILD] = Build(chip, triton_release(triton.__version__), function.origin)
            self.module.our_build = shared[_BUILD]
        if shared and _BUILD in shared:
            self.__class__, self.semantic = _Generator, _Semantic(self, shared[_BUILD])

    CodeGenerator.__init__ = __init__
    HIPBackend.make_ttgir = _corrected_stage(HIPBackend.make_ttgir, wide_offsets.make_ttgir)
    HIPBackend.make_llir = _corrected_stage(HIPBackend.make_llir, byte_shuffles.make_llir)


_install()
