"""A process that runs one model one way. A library that aborts then costs only that figure."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from inductor_rocm.errors import InvalidValue, unwrapped
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.processes import Message, replying
from inductor_rocm.switch.control import disable
from inductor_rocm.tools.compare import built_in, measure
from inductor_rocm.tools.compare.plan import Size
from inductor_rocm.tools.compare.workload import ModelStep, seed
from inductor_rocm.tools.model_file import load_model

_TIMING_SECONDS = 10.0  # a slow model gets fewer rounds
_ROOM = 2  # times the weights, for the activations and gradients of a reference on the host


def _load(request: Message) -> ModelStep:
    device = torch.device(request["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    seed()
    if request["size"]:
        return built_in.build(request["model"], Size(*request["size"]), device)
    work = ModelStep(*load_model(request["model"]), backward=request["backward"])
    gpus = {each.device for each in work.tensors if each.is_cuda}
    if device.type == "cpu" and gpus:
        raise InvalidValue("--arch emulates CPU tensors, and the model is on a GPU. Leave it out.")
    if device.type == "cuda" and gpus != {device}:
        found = " and ".join(sorted({str(each.device) for each in work.tensors})) or "no device"
        raise InvalidValue(
            f"the model and its arguments are on {found}, and must be on {device}. Move them with "
            "`.cuda()`, or choose another GPU with --gpu."
        )
    return work


def _reference(work: ModelStep, device: torch.device, file: Path) -> Message:
    if device.type == "cpu" and _ROOM * work.fp32_bytes > memory.host_available_bytes():
        raise MemoryError("the host has no room for the model in fp32")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    wide = work.in_fp32(device)
    torch.save(measure.call(wide, wide.model).results, file)
    return {"is_saved": True}


def _run(work: ModelStep, request: Message, file: Path) -> Message:
    compiler = request["compiler"]
    model = measure.compiled(work.model, compiler, request["options"])
    first = measure.call(work, model)._replace(results=[])
    later = measure.call(work, model)
    if compiler == "eager" and not request["has_reference"]:
        torch.save(later.results, file)
    reference = (
        torch.load(file, weights_only=True)
        if compiler == "eager" or request["has_reference"]
        else []
    )
    found = measure.figures(first, later, reference)
    if found["error"] is not None and not math.isfinite(found["error"]):
        found |= {"error": None, "failure": "its output has NaN or infinity, unlike the reference"}
    if request["device"] == "cpu":
        return found
    step: measure.Step = functools.partial(work.run, model)
    if request["captures"]:
        step = measure.captured(step)
    rounds = int(_TIMING_SECONDS / later.seconds / (measure.STEPS + 1))
    times = measure.latencies(work, {compiler: step}, min(max(rounds, 1), measure.ROUNDS))
    return found | {"seconds": times[compiler]}


def _failure(error: Exception) -> Message:
    ours = unwrapped(error)
    cause = ours or getattr(error, "inner_exception", None) or error
    return {
        "failure": f"{type(cause).__name__}: {cause}".splitlines()[0],
        "traceback": traceback.format_exc(),
        "misuse": str(ours) if isinstance(ours, ValueError) else None,
    }


def main() -> None:
    with replying() as reply, contextlib.suppress(KeyboardInterrupt):
        request: dict[str, Any] = json.loads(sys.stdin.readline())
        file = Path(request["folder"], "reference.pt")
        disable()  # or stock's figures would be ours
        measure.use_caches(file.with_name(request["compiler"]))
        try:
            work = _load(request)
            reply({"fingerprint": work.fingerprint(), "has_dropout": work.has_dropout})
            if device := request["reference_device"]:
                reply(_reference(work, torch.device(device), file))
            else:
                reply(_run(work, request, file))
        except Exception as error:
            reply(_failure(error))


if __name__ == "__main__":
    main()
