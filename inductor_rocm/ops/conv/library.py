"""Whether the vendor's convolution library works on a GPU."""

from __future__ import annotations

import functools

import torch

from inductor_rocm.options import Options
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.vendor import call, support
from inductor_rocm.tuning.vendor.probe_worker import CONV, CONV_BACKWARD
from inductor_rocm.tuning.vendor.prober import Prober, warn_once, warn_unprobed


def why_ruled_out(options: Options) -> str | None:
    """Say what keeps the vendor's convolution from being called, or even timed."""
    if options.conv != "auto":
        return "conv='templates'" if options.conv == "templates" else None
    if not options.library_allowed:  # MIOpen calls rocBLAS
        return "kernels='triton'" if options.kernels == "triton" else "blas='none'"
    # PyTorch would fall back on a copy of the input for each tap.
    return None if torch.backends.cudnn.enabled else "torch.backends.cudnn.enabled is False"


def works(selector: Selector, dtype: str, device: torch.device, *, backward: bool = False) -> bool:
    """Whether a probe has found so, whichever convolutions the options allow."""
    runtime = selector.runtime(device)
    ask = functools.partial(conv_rivals, dtype, backward=backward)
    return runtime is None or bool(selector.tuner.probed(ask, runtime).names)


def keeps_backward(selector: Selector, dtype: str, device: torch.device) -> bool:
    """Whether the library gets a whole backward pass, because no template of ours would compete."""
    if (runtime := selector.runtime(device)) is None:
        return True
    is_trusted = runtime.has_libraries and not selector.is_timed(runtime)
    is_chosen = selector.options.conv == "miopen" or not runtime.has_triton
    is_chosen |= is_trusted and not why_ruled_out(selector.options)
    return is_chosen and works(selector, dtype, device, backward=True)


def conv_rivals(dtype: str, prober: Prober, *, backward: bool = False) -> Rivals:
    """PyTorch's own convolution if a probe has found it working, and otherwise nothing."""
    chip, route = prober.runtime.target.chip, CONV_BACKWARD if backward else CONV
    name = support.title(CONV, chip)
    found = prober.findings(dtype, more=[route] if torch.backends.cudnn.enabled else [])
    if found.unknown:
        if prober.options.conv == "miopen":
            warn_unprobed("conv='miopen'", found.unknown)
        return Rivals.unprobed(found.unknown)

    # MIOpen gives some shapes to rocBLAS, and PyTorch some to the BLAS library that it prefers. A
    # few small convolutions may reach neither.
    faults = [
        f"it calls {support.title(library, chip)}, and {fault}"
        for library in ("rocblas", call.preferred())
        if (fault := found.faults[library])
    ]
    if fault := next(iter(faults), found.faults.get(route, "")):
        note = f"{name} cannot compute {dtype} on this GPU: {fault}"
        warn_once(f"{note}. Compiled graphs use our templates instead.", topic=f"{name} {dtype}")
        return Rivals(note=note)
    return Rivals.own(name)
