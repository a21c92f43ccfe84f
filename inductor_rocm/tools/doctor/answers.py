"""The process that answers questions about torch, Triton and the GPUs, and may die of one.

Each question names a function of this module. They import what they need themselves, since any
import may be the thing that is broken.
"""

from __future__ import annotations

import importlib.util
import json
import math
import sys
import warnings
from typing import TYPE_CHECKING, Any

from inductor_rocm.runtime.processes import replying
from inductor_rocm.support.dependencies import parse_version
from inductor_rocm.tools.doctor.driver import pci_address

if TYPE_CHECKING:
    import torch

    from inductor_rocm.runtime.base import Runtime

_HIP_KERNEL = """\
#include "check.h"
KERNEL(1) store_one(int* out) {
  inductor_rocm::check(*out == 0, "the tensor was not zeroed");
  *out = 1;
}
"""


def torch_build() -> dict[str, Any] | None:
    if not _is_installed("torch"):
        return None
    import torch

    return {"version": str(torch.__version__), "hip": torch.version.hip, "cuda": torch.version.cuda}


def triton_build() -> dict[str, Any] | None:
    if not _is_installed("triton"):
        return None
    import triton
    import triton.backends

    return {"version": triton.__version__, "backends": sorted(triton.backends.backends)}


def _is_installed(name: str) -> bool:
    """An uninstall can leave an empty folder behind, which imports as a namespace."""
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)


def missing_seams() -> list[str]:
    from inductor_rocm.compat import private_api

    return private_api.missing()


def gpus() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:  # torch gives its reason as a warning
        return {"gpus": [], "archs": [], "why_none": " ".join(str(w.message) for w in caught)}
    archs = [arch.partition(":")[0] for arch in torch.cuda.get_arch_list()]
    return {"gpus": list(map(_gpu, range(count))), "archs": archs, "why_none": ""}


def _gpu(index: int) -> dict[str, Any]:
    import torch

    from inductor_rocm.runtime.devices import device_target

    properties = torch.cuda.get_device_properties(index)
    target = device_target(torch.device("cuda", index))
    address = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return {
        "index": index,
        "name": properties.name,
        "arch": target.arch if target else properties.gcnArchName.partition(":")[0],
        "cus": target.cus if target else None,
        "memory_bytes": properties.total_memory,
        "integrated": bool(properties.is_integrated),
        "pci": None if None in address else pci_address(*address),  # type: ignore[arg-type]
    }


def accepts_hipblaslt() -> bool:
    from inductor_rocm.tuning.vendor import call

    return call.accepts("hipblaslt")


def free_bytes(index: int) -> int:
    """This also shows that torch's own kernels run."""
    import torch

    _require_one(torch.ones(1, device=torch.device("cuda", index)))
    return torch.cuda.mem_get_info(index)[0]


def triton_kernel(index: int) -> None:
    from inductor_rocm.runtime.triton_support import naming_dropped_chips, smallest_kernel

    out, runtime = _zero_on(index)
    chip = runtime.target.chip
    with naming_dropped_chips([runtime.target]):
        runtime.launcher(
            smallest_kernel(chip.backend, chip.arch, chip.wave_size), (1, 1, 1), [out]
        )()
    _require_one(out)


def hip_kernel(index: int) -> None:
    out, runtime = _zero_on(index)
    source = {"name": "store_one", "parameters": {"out": "*i32"}, "threads": 1, "text": _HIP_KERNEL}
    runtime.load_hip(arch=runtime.target.arch, **source).run((1, 1, 1), out)
    _require_one(out)


def can_print(index: int) -> bool:
    from inductor_rocm.runtime.hip.driver import find_driver

    return find_driver("hip").can_print(index)


def _zero_on(index: int) -> tuple[torch.Tensor, Runtime]:
    import torch

    from inductor_rocm.runtime.gpu import GpuRuntime

    torch.cuda.set_device(index)
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    runtime = GpuRuntime.of(out.device)
    assert runtime is not None
    return out, runtime


def _require_one(out: torch.Tensor) -> None:
    if out.item() != 1:
        raise RuntimeError(f"a kernel that stores 1 stored {out.item()}")


def attention(device: str, dtype: str) -> str:
    """The fused kernel that PyTorch runs for a common call, or "" if it has none."""
    import torch

    from inductor_rocm.compat import sdpa
    from inductor_rocm.tuning.dtypes import STORAGE

    x = torch.ones(1, 2, 128, 64, dtype=STORAGE[dtype].torch, device=device)
    fused, output = sdpa.run(sdpa.SdpaCall(x, x, x, is_causal=True))
    if not (output.cpu().double() - 1).abs().max() < 0.1:
        raise RuntimeError("it gave a wrong answer")
    return fused


def blas(index: int, dtype: str) -> list[dict[str, Any]]:
    """Probe afresh and save nothing, so that a repair shows at once."""
    import torch

    from inductor_rocm.cache.entry import LIBRARIES
    from inductor_rocm.tuning.vendor import call, probe, support

    out, runtime = _zero_on(index)
    target = runtime.target
    rocm, preferred = parse_version(torch.version.hip), call.preferred()
    absent = {name: support.obstacle(name, target.chip, dtype, rocm) for name in LIBRARIES}
    if not absent["hipblaslt"] and not call.accepts("hipblaslt"):
        absent["hipblaslt"] = "PyTorch does not support it on every visible GPU"
    doubtful = [name for name in LIBRARIES if not absent[name] or name == preferred]
    faults = probe.faults(out.device, dtype, doubtful, preferred, math.inf)
    return [
        {
            "library": support.title(name, target.chip),
            "dtype": dtype,
            "fault": faults.get(name, absent[name]),
            "probed": name in faults,
            "preferred": name == preferred,
        }
        for name in LIBRARIES
    ]


def summary(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause}"


def serve() -> None:
    with replying() as reply:
        for line in sys.stdin:
            question = json.loads(line)
            try:
                reply({"answer": globals()[question["name"]](*question["arguments"])})
            except Exception as error:
                reply({"error": summary(error)})


if __name__ == "__main__":
    serve()
