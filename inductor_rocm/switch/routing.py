"""Decide who compiles a graph that was meant for stock Inductor, and with which options."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from inductor_rocm.backend import compile_with, gpu_runtimes
from inductor_rocm.compat import compile as inductor
from inductor_rocm.compat import inductor_fixes, settings, virtual_tracing
from inductor_rocm.compat.diversion import CompileCall
from inductor_rocm.errors import CannotPackage, InductorRocmError, NotPackagedWarning
from inductor_rocm.options import MODES, Options, parse_options
from inductor_rocm.switch.setting import Setting
from inductor_rocm.tuning import head_start

log = logging.getLogger(__name__)

NO_GPU = "on no GPU that we know"
_STOCK = "inductor"


def claim_tracing(current: Callable[[], Setting]) -> None:
    """Dynamo has traced a function before `compile_fx` is called, so it must know of us earlier."""

    def is_ours(backend: str | None) -> bool:
        return backend == _STOCK and current() is not None

    def emulates(backend: str | None, _: object) -> bool:
        with contextlib.suppress(InductorRocmError):  # the compile reports a bad option
            return is_ours(backend) and parse_options(current()).arch is not None
        return True

    head_start.claim(is_ours, lambda patches: _options(patches, current() or {}))
    inductor_fixes.claim(is_ours)
    virtual_tracing.claim(emulates)


def compile_call(call: CompileCall, defaults: Mapping[str, Any]) -> Any:
    if not isinstance(call.module, torch.fx.GraphModule):
        return leave("not traced yet", call)
    devices = inductor.graph_devices(call.module, call.inputs)
    if others := {device.type for device in devices} - {"cpu", "cuda"}:
        return leave(f"on the {min(others)} device", call)
    options = _options(call.patches, defaults)
    if gpus := gpu_runtimes(devices, options.arch):
        where = " and ".join(dict.fromkeys(f"the {gpu.target.product}" for gpu in gpus))
    elif options.arch is None:
        return leave(NO_GPU, call)
    elif settings.is_packaging():
        _warn_not_packaged("its tensors are on the CPU, and a package cannot hold the emulator")
        return leave("for AOTInductor", call)
    else:
        where = f"an emulated {options.arch.arch}"
    _say_once(f"inductor_rocm is switched on, and compiles for {where} in place of Inductor.")

    # A compile changes the graph that it is given.
    spare = inductor.copy_of_graph(call.module) if settings.is_packaging() else call.module
    try:
        return compile_with(options, call.module, call.inputs, passed_on=call.others)
    except CannotPackage as error:
        _warn_not_packaged(str(error))
    return leave("for AOTInductor", dataclasses.replace(call, module=spare))


def leave(reason: str, call: CompileCall) -> Any:
    """`reason` completes "the graph is"."""
    if not settings.is_packaging():
        _say_once(f"inductor_rocm is switched on, but Inductor keeps graphs that are {reason}.")
    return call.stock()


def _options(patches: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """`torch.compile` has turned its mode into Inductor's options. We read modes our own way."""
    modes = {name: settings.stock_mode(name) for name in MODES}
    given = [name for name, own in modes.items() if own.items() <= patches.items()]
    mode = max(given, key=lambda name: len(modes[name]))
    options = parse_options({**defaults, "mode": mode} if modes[mode] else defaults)
    rest = {name: value for name, value in patches.items() if name not in modes[mode]}
    return dataclasses.replace(options, inductor={**options.inductor, **rest})


def _warn_not_packaged(reason: str) -> None:
    message = f"AOTInductor's package gets stock Inductor's kernels, and none of ours: {reason}."
    warnings.warn(message, NotPackagedWarning, stacklevel=1)


@functools.cache
def _say_once(line: str) -> None:
    log.warning(line)  # the lowest level that Python shows by default
