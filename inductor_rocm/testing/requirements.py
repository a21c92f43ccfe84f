"""Whether a test can run here: by what the chip can do and the memory that is free, not by name."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from inductor_rocm.cache.store import Store
from inductor_rocm.errors import InvalidValue, hint
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import parse_size
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.devices import device_target
from inductor_rocm.support.dependencies import parse_version
from inductor_rocm.support.tables import format_bytes
from inductor_rocm.tuning.vendor import support
from inductor_rocm.tuning.vendor.health import Inquiry


@dataclass(frozen=True)
class Machine:
    target: Target | None  # None if there is no GPU that we know, and none is emulated
    gpu: torch.device | None

    @staticmethod
    def find(chip: Target | None) -> Machine:
        """The current GPU, unless `chip` is another one, which is then emulated."""
        if torch.cuda.is_available():
            gpu = torch.device("cuda", torch.cuda.current_device())
            target = device_target(gpu)
            if chip is None or (target and target.arch == chip.arch):
                return Machine(target, gpu)
        return Machine(chip, None)

    def why_not(self, capabilities: Sequence[object], memory: object = None) -> str | None:
        """The reason to skip a test that needs these, if there is one."""
        checks = [_capability(name) for name in capabilities]
        size = None if memory is None else _size(memory)
        for title, check in checks:
            if why := check(self):
                return f"needs {title}, and {why}"
        if size and (why := self._lacks_memory(size)):
            return f"needs {format_bytes(size)} of memory, and {why}"
        return None

    def _lacks_gpu(self) -> str | None:
        if self.gpu:
            return None
        return f"{self.target.arch} is only emulated" if self.target else "PyTorch sees none"

    def _lacks(self, field: str) -> str | None:
        if self.target is None:
            return self._no_target()
        return None if getattr(self.target.chip, field) else f"{self.target.arch} has none"

    def _lacks_hipblaslt(self) -> str | None:
        if self.target is None:
            return self._no_target()
        rocm = parse_version(torch.version.hip)
        if obstacle := support.obstacle("hipblaslt", self.target.chip, "fp16", rocm):
            return obstacle
        if self.gpu is None:
            return "the emulator has no vendor libraries"
        inquiry = Inquiry(self.gpu, self.target, "fp16", ["hipblaslt"], store=Store())
        probed = inquiry.health(math.inf)
        if probed.unknown:
            return f"it could not be probed, as {probed.unknown}"
        fault = probed.faults["hipblaslt"]
        return f"it does not work on this GPU: {fault}" if fault else None

    def _no_target(self) -> str:
        if self.gpu:
            return "this GPU's family is not in the target table"
        return "there is neither a GPU nor a --rocm-arch"

    def _lacks_memory(self, size: int) -> str | None:
        if not self.gpu and self.target and (self.target.memory_bytes or size) < size:
            return f"the {self.target.product} has {format_bytes(self.target.memory_bytes or 0)}"
        if self._available() < size:
            gc.collect()  # an earlier test's tensors may be waiting for it
        if (available := self._available()) < size:
            return f"the {'GPU' if self.gpu else 'host'} has {format_bytes(available)} available"
        return None

    def _available(self) -> int:
        return memory.available_bytes(self.gpu, None) if self.gpu else memory.host_available_bytes()


_Capability = tuple[str, Callable[[Machine], str | None]]
_CAPABILITIES: Mapping[str, _Capability] = {
    "gpu": ("a GPU", Machine._lacks_gpu),
    "fp8": ("fp8 instructions", lambda machine: machine._lacks("fp8_family")),
    "matrix_cores": ("matrix cores", lambda machine: machine._lacks("matrix_dtypes")),
    "hipblaslt": ("hipBLASLt", Machine._lacks_hipblaslt),
}


def _capability(name: object) -> _Capability:
    if found := _CAPABILITIES.get(str(name).lower()):
        return found
    raise InvalidValue(
        f"rocm_requires knows no capability {name!r}: {hint(name, _CAPABILITIES)}They are "
        f"{', '.join(_CAPABILITIES)}. It takes no chip's name, and a size as memory='4GiB'."
    )


def _size(memory: object) -> int:
    try:
        return parse_size(memory)
    except InvalidValue as error:
        raise InvalidValue(f"invalid rocm_requires(memory={memory!r}): {error}") from None
