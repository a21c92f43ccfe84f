"""rocBLAS, hipBLASLt and fused attention as ROCm's PyTorch calls them. The CPU's kernels compute.

Which library gets a GEMM follows ATen's `Blas.cpp`, and its handles follow `CublasHandlePool.cpp`.
"""

import functools
import os
import sys
import threading
import warnings

import torch

from inductor_rocm.tuning.vendor import call
from standin.device import LAUNCH_SECONDS

_GEMMS = ("mm", "addmm", "bmm", "baddbmm")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
PREFER_HIPBLASLT = ("gfx90a", "gfx942", "gfx950", "gfx1200", "gfx1201")


class Libraries:
    def __init__(self, device, cuda):
        self._device, self._cuda = device, cuda
        self.calls = []  # the library of each GEMM, with "+bias" if it fused one
        self.seconds = dict.fromkeys(("rocblas", "hipblaslt", "attention"), 10 * LAUNCH_SECONDS)
        self._may_fuse = None  # settled by the first `mm` or `addmm`
        self._handles = set()
        self._overrides = torch.library.Library("aten", "IMPL")
        for name in (*_GEMMS, *(f"{name}.out" for name in _GEMMS), _ATTENTION):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            serve = self._attention if name == _ATTENTION else functools.partial(self._gemm, name)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is overridden
                self._overrides.impl(
                    name, functools.partial(serve, kernel), "CPU", with_keyset=True
                )

    def _gemm(self, name, kernel, keys, *operands, **keywords):
        compute = functools.partial(kernel.call_boxed, keys, *operands, **keywords)
        if operands[0].dtype == torch.float64:  # a reference, which the host computes
            return compute()
        library, op = call.preferred(), name.removesuffix(".out")
        if op in ("mm", "addmm") and self._may_fuse is None:
            self._may_fuse = library == "hipblaslt"
        if not operands[-1].numel():
            return compute()
        if library == "hipblaslt":
            self._make_handle()
        is_fused = op == "addmm" and library == "hipblaslt" and operands[0].dim() == 1

        def run():
            self.calls.append(library + "+bias" * (is_fused and self._may_fuse))
            self._device.clock += self.seconds[library]
            return compute()

        self._cuda.check_last_error()
        if "out" not in keywords:
            return run()
        self._device.enqueue(self._cuda.raw_stream(), run)
        return keywords["out"]

    def _make_handle(self):
        owner = threading.get_ident(), self._cuda.current_device(), self._cuda.raw_stream()
        is_made_ahead = self._device.card.target.arch in PREFER_HIPBLASLT  # by `capture_begin`
        if self._cuda.is_current_stream_capturing() and not (
            owner in self._handles or is_made_ahead
        ):
            print("hipblasLtCreate error: the stream is capturing", file=sys.stderr, flush=True)
            os._exit(1)
        self._handles.add(owner)

    def _attention(self, kernel, keys, *operands, **keywords):
        self._device.clock += self.seconds["attention"]
        return kernel.call_boxed(keys, *operands, **keywords)
