"""All that the doctor knows of a machine, and how it is gathered."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inductor_rocm.errors import MissingDependency
from inductor_rocm.runtime.hip.clang import find_clang
from inductor_rocm.runtime.processes import NO_TUNABLE_OP, Child, python_command
from inductor_rocm.support.environment import redacted
from inductor_rocm.tools.doctor import answers
from inductor_rocm.tools.doctor.driver import Driver, Node, read_driver
from inductor_rocm.tools.doctor.host import Host, read_host

_COMMAND = python_command(answers.__name__)
_DTYPES = ("fp16", "bf16", "fp32")
_ANSWER_TIMEOUT_SECONDS = 120.0  # importing torch from a network drive can take a minute
_PROBE_TIMEOUT_SECONDS = 400.0  # longer than the BLAS probe's own limits allow it


@dataclass(kw_only=True)
class Torch:
    version: str | None = None  # None if it is missing, or has a fault
    fault: str = ""
    hip: str | None = None
    cuda: str | None = None
    archs: list[str] = field(default_factory=list)  # that it has kernels for, if it sees a GPU
    seam_fault: str = ""  # what we need of its private parts, and it lacks
    gpu_fault: str = ""  # what came of listing the GPUs, if that failed
    why_no_gpu: str = ""
    accepts_hipblaslt: bool | None = None


@dataclass(kw_only=True)
class Triton:
    version: str | None = None
    fault: str = ""
    backends: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Route:
    """One BLAS library, for one dtype."""

    library: str
    dtype: str
    fault: str
    probed: bool  # if not, it was known beforehand to be unavailable
    preferred: bool


@dataclass(kw_only=True)
class Gpu:
    """One GPU as torch sees it. Of several alike, only the first is asked for its routes."""

    index: int
    name: str
    arch: str
    cus: int | None  # None if we do not know its family
    memory_bytes: int
    integrated: bool
    pci: str | None
    free_bytes: int | None = None
    kernels: dict[str, str] = field(default_factory=dict)  # "torch", "triton", "hip": the fault
    can_print: bool | None = None  # whether HIP launches a kernel that has an assertion's message
    blas: list[Route] = field(default_factory=list)
    attention: dict[str, str] = field(default_factory=dict)  # PyTorch's fused kernel, by dtype
    unanswered: dict[str, str] = field(default_factory=dict)  # "blas", "attention": the reason


@dataclass(kw_only=True)
class Facts:
    host: Host
    driver: Driver
    torch: Torch
    triton: Triton
    gpus: list[Gpu]
    has_clang: bool  # for emulating HIP kernels

    def node_of(self, gpu: Gpu) -> Node | None:
        return next((node for node in self.driver.nodes if node.pci == gpu.pci), None)


class Unanswered(Exception):
    """A question raised an error, ended its process or hung it."""


class Inquiry(contextlib.AbstractContextManager["Inquiry"]):
    """Asks the questions of `answers.py`. After a failure, the next gets a fresh process."""

    def __init__(self) -> None:
        self._child: Child | None = None

    def ask(self, question: Any, *arguments: object, seconds: float | None = None) -> Any:
        try:
            self._child = self._child or Child(_COMMAND, NO_TUNABLE_OP)
            self._child.send({"name": question.__name__, "arguments": arguments})
            reply = self._child.receive(seconds or _ANSWER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            reply = {"error": f"it hung ({error})"}
        except EOFError as error:
            reply = {"error": f"it ended its process ({error})"}
        except OSError as error:
            reply = {"error": f"no process could be started to ask it ({error})"}
        if "error" in reply:
            self.__exit__()
            raise Unanswered(redacted(reply["error"]))
        return reply["answer"]

    def __exit__(self, *exception: object) -> None:
        if self._child:
            self._child.stop()
        self._child = None


def gather(root: Path = Path("/"), *, routes: bool = True) -> Facts:
    """Without `routes`, no vendor library is called, which saves most of the time."""
    with Inquiry() as inquiry:
        torch = Torch(**_build(inquiry, answers.torch_build))
        triton = Triton(**_build(inquiry, answers.triton_build))
        if torch.version and triton.version:
            torch.seam_fault = _seam_fault(inquiry)
        gpus = _list_gpus(inquiry, torch) if torch.version else []
        kinds = set()
        for gpu in gpus:
            _try_kernels(inquiry, gpu, with_triton=bool(triton.version))
            if routes and gpu.cus and not gpu.kernels["torch"] and gpu.arch not in kinds:
                kinds.add(gpu.arch)
                _try_routes(inquiry, gpu)
    return Facts(
        host=read_host(),
        driver=read_driver(root),
        torch=torch,
        triton=triton,
        gpus=gpus,
        has_clang=_has_clang(),
    )


def _build(inquiry: Inquiry, question: Any) -> dict[str, Any]:
    try:
        return inquiry.ask(question) or {}
    except Unanswered as error:
        return {"fault": str(error)}


def _seam_fault(inquiry: Inquiry) -> str:
    try:
        missing = inquiry.ask(answers.missing_seams)
    except Unanswered as error:
        return f"Inductor cannot be imported: {error}"
    return f"it lacks {', '.join(missing)}" if missing else ""


def _list_gpus(inquiry: Inquiry, torch: Torch) -> list[Gpu]:
    try:
        found = inquiry.ask(answers.gpus)
    except Unanswered as error:
        torch.gpu_fault = str(error)
        return []
    torch.archs, torch.why_no_gpu = found["archs"], redacted(found["why_none"])
    if found["gpus"]:
        with contextlib.suppress(Unanswered):  # the questions that follow will say more
            torch.accepts_hipblaslt = inquiry.ask(answers.accepts_hipblaslt)
    return [Gpu(**gpu) for gpu in found["gpus"]]


def _try_kernels(inquiry: Inquiry, gpu: Gpu, *, with_triton: bool) -> None:
    try:
        gpu.free_bytes, gpu.kernels["torch"] = inquiry.ask(answers.free_bytes, gpu.index), ""
    except Unanswered as error:
        gpu.kernels["torch"] = str(error)
        return
    questions = {"triton": answers.triton_kernel} if with_triton else {}
    for name, question in (questions | {"hip": answers.hip_kernel}).items() if gpu.cus else ():
        try:
            gpu.kernels[name] = redacted(inquiry.ask(question, gpu.index) or "")
        except Unanswered as error:
            gpu.kernels[name] = str(error)
    if gpu.cus and gpu.arch.startswith("gfx"):
        with contextlib.suppress(Unanswered):
            gpu.can_print = inquiry.ask(answers.can_print, gpu.index)


def _try_routes(inquiry: Inquiry, gpu: Gpu) -> None:
    try:
        for dtype in _DTYPES:
            found = inquiry.ask(answers.blas, gpu.index, dtype, seconds=_PROBE_TIMEOUT_SECONDS)
            gpu.blas += [Route(**route | {"fault": redacted(route["fault"])}) for route in found]
    except Unanswered as error:
        gpu.unanswered["blas"] = str(error)
    try:
        for dtype in _DTYPES:
            gpu.attention[dtype] = inquiry.ask(answers.attention, f"cuda:{gpu.index}", dtype)
    except Unanswered as error:
        gpu.unanswered["attention"] = str(error)


def _has_clang() -> bool:
    try:
        find_clang()
    except MissingDependency:
        return False
    return True
