"""The traps between torch and the GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.support.dependencies import parse_version
from inductor_rocm.tools.doctor.driver import KFD, Node, arch_name
from inductor_rocm.tools.doctor.facts import Facts, Gpu
from inductor_rocm.tools.doctor.finding import GET_ROCM_TORCH, ON_WINDOWS, Finding, unset
from inductor_rocm.tools.doctor.host import OVERRIDE, VISIBILITY
from inductor_rocm.tuning.vendor.support import lists_hipblaslt

_DROPPED = f"{UnknownArch.__name__}: "
_PASS_DEVICES = "Start the container with `--device /dev/kfd --device /dev/dri`"
_SEE_KERNEL_LOG = (
    "The Device Manager shows the state of AMD's driver."
    if ON_WINDOWS
    else "`sudo dmesg | grep -E 'amdgpu|kfd'` shows what the driver says."
)


def access(facts: Facts) -> Iterator[Finding]:
    driver = facts.driver
    if facts.gpus:  # a container is often given just some of the GPUs
        return
    if driver.pci_devices and not (driver.nodes or driver.unreadable_nodes or driver.in_wsl):
        yield Finding(
            "driver",
            "error",
            "An AMD GPU is on the PCI bus, but the amdgpu driver offers none for compute.",
            "Run `sudo modprobe amdgpu` on the host, and remove any `nomodeset` from the kernel's "
            f"command line. A new card may need a newer kernel and firmware. {_SEE_KERNEL_LOG}",
        )
    barred = {each.path: each for each in driver.barred}
    if KFD not in barred and any(node.render_node not in barred for node in driver.nodes):
        return
    if denied := [each for each in driver.barred if each.error == "EACCES"]:
        groups = sorted({each.group or "render" for each in denied})
        if driver.in_container:
            added = " ".join(f"--group-add $(stat -c %g {each.path})" for each in denied[:2])
            fix = f"Start the container with `{added}`, or in Podman `--group-add keep-groups`."
        elif "root" in groups:
            fix = (
                "No group but root's has access. Add a udev rule that gives the `render` group "
                "mode 0660, and run `sudo usermod -aG render $USER`."
            )
        else:
            fix = f"Run `sudo usermod -aG {','.join(groups)} $USER`, and log in again."
        paths = " or ".join(each.path for each in denied)
        yield Finding("kfd-access", "error", f"You have no permission to open {paths}.", fix)
    elif driver.barred or driver.unreadable_nodes:
        problem = "This process is not allowed any of the AMD GPUs."
        if driver.barred:
            first = driver.barred[0]
            why = "does not exist" if first.error == "ENOENT" else f"gives {first.error}"
            problem = f"{first.path} {why}, so ROCm cannot reach the GPU."
        fix = (
            f"{_PASS_DEVICES}."
            if driver.in_container
            else f"Under a job scheduler or in a sandbox, ask for a GPU. {_SEE_KERNEL_LOG}"
        )
        yield Finding("kfd-access", "error", problem, fix)


def override(facts: Facts) -> Iterator[Finding]:
    claims = {}
    for name, value in facts.host.variables.items():
        if not name.startswith(OVERRIDE):
            continue
        if numbers := re.fullmatch(r"\s*(\d+)\.(\d+)\.(\d+)", value):
            claims[name] = arch_name(*map(int, numbers.groups()))
        elif facts.torch.hip or facts.driver.has_gpu:
            yield Finding(
                "override",
                "error",
                f"{name} is {value!r}, which ROCm rejects.",
                f"Run {unset(name)}. A valid value has three numbers, such as 11.0.0 for gfx1100.",
            )
    if claims and facts.torch.hip and facts.gpus and not facts.driver.nodes:
        yield Finding(
            "override",
            "warning",
            f"{' and '.join(claims)} may hide the real chip, and there is no driver here to ask.",
            "Unset it, unless PyTorch has no kernels for your chip.",
        )
    in_use = [node for gpu in facts.gpus if (node := facts.node_of(gpu))] or facts.driver.nodes
    for node in in_use:
        name = own if (own := f"{OVERRIDE}_{node.number}") in claims else OVERRIDE
        if name in claims and node.arch not in ("", claims[name]):
            yield _disguise(facts, node, name, claims[name])


def _disguise(facts: Facts, node: Node, variable: str, claimed: str) -> Finding:
    real, archs = node.arch, facts.torch.archs
    problem = f"{variable} makes the {real} ({node.cus} CUs) pass for a {claimed}"
    stand_in = _stand_in(real, archs)
    if real in archs:
        fix = f"Run {unset(variable)}: this PyTorch has kernels for {real}."
    elif stand_in not in (None, claimed):
        fix = f"This PyTorch has no kernels for {real}. {_suggest_override(real, archs)}"
    else:
        fix = f"Unset it once you have a PyTorch with kernels for {real}. Until then, run "
        fix += "`inductor-rocm selftest`."
    if not _may_pass_for(real, claimed):
        if len({each.arch for each in facts.driver.nodes}) > 1 and variable == OVERRIDE:
            fix = (
                f"It applies to every GPU. Unset it, set {OVERRIDE}_N for node N alone, or hide "
                "this GPU with ROCR_VISIBLE_DEVICES."
            )
        elif real not in archs and not stand_in:
            fix = f"Run {unset(variable)}, and install a PyTorch with kernels for {real}."
        problem += ", whose instruction set differs. Kernels will crash or be wrong."
        return Finding("override", "error", problem, fix)
    problem += f", so kernels are built, chosen and cached for a {claimed}."
    if 0 < _registers(real) < _registers(claimed):
        problem += " The real chip has fewer registers than they are planned for."
    return Finding("override", "warning", problem, fix)


def _may_pass_for(real: str, claimed: str) -> bool:
    """An RDNA generation mostly shares its instructions. gfx9 spans Vega and each CDNA."""
    if real.startswith("gfx9"):
        return real[:-1] == claimed[:-1] and not (real in CHIPS and claimed in CHIPS)
    return real[:-2] == claimed[:-2]


def _registers(arch: str) -> int:
    return CHIPS[arch].vgprs_per_simd if arch in CHIPS else 0


def _stand_in(arch: str, archs: Sequence[str]) -> str | None:
    """The closest chip of an RDNA family. Chips of gfx9 differ too much to pass for each other."""
    kin = [each for each in archs if each[:-1] == arch[:-1] and not arch.startswith("gfx9")]
    return min(kin, key=lambda each: (_registers(each) != _registers(arch), each), default=None)


def _suggest_override(arch: str, archs: Sequence[str]) -> str:
    fix = f"Install a build that has, as AMD's own for {arch} may"
    if not (stand_in := _stand_in(arch, archs)):
        return f"{fix}."
    value = f"{stand_in[3:-2]}.{int(stand_in[-2], 16)}.{int(stand_in[-1], 16)}"
    return f"{fix}, or set {OVERRIDE}={value}: {stand_in} is the closest that it has."


def unseen(facts: Facts) -> Iterator[Finding]:
    """For when nothing more definite explains why torch has no GPU."""
    torch, variables = facts.torch, facts.host.variables
    explained = any(each.severity == "error" for each in (*access(facts), *override(facts)))
    if facts.gpus or explained or not (torch.hip or torch.gpu_fault):
        return
    masks = [name for name in VISIBILITY if name in variables]
    unmask = f"Run {unset(*masks)}, or name a GPU that exists. They count from 0."
    reinstall = f"{_SEE_KERNEL_LOG} If all is well there, re{GET_ROCM_TORCH}."
    if torch.gpu_fault:
        problem = f"torch fails when it lists the GPUs: {torch.gpu_fault}."
        yield Finding("no-gpu", "error", problem, f"{unmask} " * bool(masks) + reinstall)
    elif not facts.driver.has_gpu:
        fix = "CPU tensors with the option `arch` still run, on the emulator."
        if ON_WINDOWS:
            fix = "Install the release of AMD's driver that this PyTorch's notes name."
        elif facts.driver.in_wsl:
            fix = "WSL needs AMD's driver for Windows, and the ROCm runtime that is made for WSL."
        yield Finding("no-gpu", "warning", "torch is built for ROCm, but sees no AMD GPU.", fix)
    elif masks:
        values = " and ".join(f"{name}={variables[name]!r}" for name in masks)
        yield Finding("no-gpu", "error", f"torch sees no GPU under {values}.", unmask)
    else:
        problem = f"The driver has an AMD GPU, but torch sees none. {torch.why_no_gpu}".strip()
        yield Finding("no-gpu", "error", problem, reinstall)


def integrated_gpu(facts: Facts) -> Iterator[Finding]:
    if not facts.torch.hip or facts.torch.accepts_hipblaslt is not False:
        return
    rocm = parse_version(facts.torch.hip)
    listed = [gpu for gpu in facts.gpus if lists_hipblaslt(gpu.arch, rocm)]
    # If our list has them all, this build's is shorter, and an APU is the likeliest to be missing.
    able = listed if listed != facts.gpus else [gpu for gpu in listed if not gpu.integrated]
    if able and (others := [gpu for gpu in facts.gpus if gpu not in able]):
        yield Finding(
            "integrated-gpu",
            "warning",
            f"PyTorch turns hipBLASLt off for {_names(able)}, because it also sees "
            f"{_names(others)}, where that library is not supported.",
            f"Set {_showing_only(facts, able)}.",
        )


def _showing_only(facts: Facts, gpus: Sequence[Gpu]) -> str:
    """torch numbers the GPUs within what the variable already shows."""
    variables = facts.host.variables
    shown = variables.get("HIP_VISIBLE_DEVICES") or variables.get("CUDA_VISIBLE_DEVICES")
    names = dict(enumerate(shown.split(","))) if shown else {}
    return "HIP_VISIBLE_DEVICES=" + ",".join(names.get(g.index, str(g.index)).strip() for g in gpus)


def _names(gpus: Sequence[Gpu]) -> str:
    return " and ".join(f"GPU {gpu.index} ({gpu.name}, {gpu.arch})" for gpu in gpus)


def kernels(facts: Facts) -> Iterator[Finding]:
    working = [gpu for gpu in facts.gpus if not gpu.kernels.get("torch")]
    for gpu in facts.gpus:
        name, archs = _names([gpu]), facts.torch.archs
        if fault := gpu.kernels.get("torch"):
            fix = f"See that it has free memory. {_SEE_KERNEL_LOG}"
            if facts.torch.hip and gpu.arch not in archs:
                fix = f"It has no kernels for {gpu.arch}. {_suggest_override(gpu.arch, archs)}"
            if working:
                fix = f"To use only the others, set {_showing_only(facts, working)}."
            problem = f"PyTorch's own kernels do not run on {name}: {fault}."
            is_spare = bool(working) and gpu.index > 0
            yield Finding("kernels", "warning" if is_spare else "error", problem, fix)
        fault = gpu.kernels.get("triton", "")
        if fault.startswith(_DROPPED):  # that error gives the cause, and then the fix
            cause, _, fix = fault.removeprefix(_DROPPED).partition(". ")
            yield Finding("triton", "warning", f"{cause}.", fix)
        elif fault and not (facts.host.c_fault or facts.host.build_cache_faults):
            problem = f"A Triton kernel does not run on {name}: {fault}."
            fix = f"To get a Triton that matches, re{GET_ROCM_TORCH}."
            yield Finding("kernels", "error", problem, fix)
        if fault := gpu.kernels.get("hip"):
            problem = f"A HIP kernel does not run on {name}: {fault}."
            fix = "Reinstall PyTorch, which brings hipRTC, or use the option kernels='triton'."
            yield Finding("hip-compiler", "warning", problem, fix)


def atomics(facts: Facts) -> Iterator[Finding]:
    """Triton's assertions print from 3.7 on. Our own then stop a kernel without a message."""
    is_affected = parse_version(facts.triton.version) >= (3, 7) and not ON_WINDOWS
    for gpu in facts.gpus:
        if is_affected and gpu.can_print is False and not _is_spare(gpu):
            yield Finding(
                "pcie-atomics",
                "warning",
                f"The link to {_names([gpu])} has no PCIe atomics, so HIP refuses each Triton "
                "kernel that checks an index, as an embedding's does.",
                "Compile with the option kernels='hip', or move the card to a slot that is wired "
                "to the processor.",
            )


def _is_spare(gpu: Gpu) -> bool:
    """A processor's own graphics, which no model uses unless it is told to."""
    return gpu.integrated and gpu.index > 0


def unlisted_chip(facts: Facts) -> Iterator[Finding]:
    for gpu in facts.gpus:
        if facts.torch.hip and gpu.arch not in CHIPS and not _is_spare(gpu):
            effect = "it gets careful defaults" if gpu.cus else "stock Inductor compiles for it"
            fix = "Please send us the report of `inductor-rocm selftest`."
            yield Finding(
                "unlisted-chip",
                "warning",
                f"{_names([gpu])} is not in inductor_rocm's table, so {effect}.",
                fix if gpu.cus else "Use a chip that `inductor-rocm configs --archs` lists.",
            )


def libraries(facts: Facts) -> Iterator[Finding]:
    for gpu in facts.gpus:
        broken = [route for route in gpu.blas if route.probed and route.fault]
        for library in dict.fromkeys(route.library for route in broken):
            routes = [route for route in broken if route.library == library]
            dtypes = ", ".join(route.dtype for route in routes)
            eager = ", but eager PyTorch calls it" if routes[0].preferred else ""
            yield Finding(
                "blas",
                "warning",
                f"{library} cannot compute {dtypes} on {_names([gpu])}: {routes[0].fault}. "
                f"Compiled graphs avoid it{eager}.",
                f"Install a PyTorch whose {library} has kernels for {gpu.arch}, and then run "
                "`inductor-rocm cache clear`.",
            )
        if fault := gpu.unanswered.get("blas"):
            problem = f"The BLAS libraries could not be probed on {_names([gpu])}: {fault}."
            yield Finding("blas", "warning", problem, "Try again when the GPU is idle.")
        if fault := gpu.unanswered.get("attention"):
            problem = f"PyTorch's attention fails on {_names([gpu])}: {fault}."
            fix = "Compile with the option kernels='triton', which never calls it."
            yield Finding("attention", "warning", problem, fix)
