"""Turn the switch on for a test run, and count what comes of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from inductor_rocm import emulator
from inductor_rocm.compat import compile as inductor
from inductor_rocm.compat import first_launch, private_api
from inductor_rocm.errors import CannotEmulate, NoGpu
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import ENV_PREFIX
from inductor_rocm.runtime.devices import device_target
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.hip.kernel import GpuKernel
from inductor_rocm.switch import control, routing
from inductor_rocm.testing.tally import Tally

_ARCH_VARIABLE = f"{ENV_PREFIX}ARCH"


class Diversion:
    """CPU tensors are emulated for `chip`. Without one, only graphs on a GPU become ours."""

    def __init__(self, chip: Target | None, tally: Tally) -> None:
        self.destination = _emulator_of(chip) if chip else _gpu()
        self._arch = chip.product if chip else None
        self._tally = tally
        self._is_on = True

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_set_arch, os.environ.get(_ARCH_VARIABLE))
            _set_arch(self._arch)
            for scope in (
                control.enable(arch=self._arch),
                first_launch.noting_launches(self._count_gpu_launch),
                _followed_by(GpuKernel, "run", lambda *_: self._count_gpu_launch()),
                _followed_by(emulator, "launch", self._count_emulated_launch),
                _followed_by(inductor, "compile_extended", self._count_graph),
                _followed_by(
                    inductor, "compile_stock", lambda *_: self._count_left(None, routing.NO_GPU)
                ),
                _followed_by(routing, "leave", self._count_left),
            ):
                stack.enter_context(scope)
            yield

    def switch(self, *, is_on: bool) -> None:
        """While it is off, compiles are as written. Launches are still counted."""
        if is_on == self._is_on:
            return
        self._is_on = is_on
        _set_arch(self._arch if is_on else None)
        if is_on:
            control.enable(arch=self._arch)
        else:
            control.disable()

    def _count_graph(self, *_: object) -> None:
        self._tally.counts["graphs"] += 1

    def _count_left(self, _: object, reason: str) -> None:
        self._tally.left[f"as they were {reason}"] += 1

    def _count_emulated_launch(self, stats: emulator.Stats, program: emulator.Program) -> None:
        self._tally.launches[f"{program.arch} code on the emulator"] += 1
        self._tally.counts["instructions"] += stats.wave_instructions
        self._tally.counts["matrix instructions"] += stats.matrix_instructions

    def _count_gpu_launch(self) -> None:
        target = device_target(torch.device("cuda"))
        assert target is not None
        self._tally.launches[f"{target.arch} code on the {target.product}"] += 1


def _emulator_of(chip: Target) -> str:
    if not emulator.supports(chip.arch):
        raise CannotEmulate(f"the emulator cannot run {chip.arch}. Choose another chip.")
    EmulatedRuntime.of(chip)
    return f"{chip.arch} ({chip.product}), on the emulator"


def _gpu() -> str:
    if not torch.cuda.is_available():
        raise NoGpu("PyTorch sees no GPU. Name a chip to emulate, such as gfx1101.")
    if (target := device_target(torch.device("cuda"))) is None:
        raise NoGpu("this GPU's family is not in the target table. Choose another GPU.")
    private_api.require()
    return f"{target.arch} ({target.product})"


def _set_arch(arch: str | None) -> None:
    """This reaches `explain`, and the compiles that name our backend themselves."""
    if arch is None:
        os.environ.pop(_ARCH_VARIABLE, None)
    else:
        os.environ[_ARCH_VARIABLE] = arch


def _followed_by(
    owner: object, name: str, note: Callable[[Any, Any], None]
) -> contextlib.AbstractContextManager[object]:
    """After each call of a function of ours, give `note` its result and its first argument."""
    function = getattr(owner, name)

    def noted(first: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(first, *args, **kwargs)
        note(result, first)
        return result

    return mock.patch.object(owner, name, noted)
