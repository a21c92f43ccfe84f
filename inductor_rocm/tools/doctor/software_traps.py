"""The traps in what is installed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from inductor_rocm.cache.store import MOVE_IT
from inductor_rocm.options import parse_arch
from inductor_rocm.support.dependencies import TESTED, TRITON, is_tested, parse_version
from inductor_rocm.support.quantities import unquoted
from inductor_rocm.switch.setting import ENABLE, OPTIONS, is_off
from inductor_rocm.tools.doctor.facts import Facts
from inductor_rocm.tools.doctor.finding import GET_ROCM_TORCH, ON_WINDOWS, Finding, unset
from inductor_rocm.tools.doctor.host import AUTOLOAD, INDUCTOR_CACHE, OUR_VARIABLES


def torch_itself(facts: Facts) -> Iterator[Finding]:
    torch = facts.torch
    is_amd = facts.driver.has_gpu or facts.driver.in_wsl or torch.hip
    install = GET_ROCM_TORCH if is_amd else f"run `pip install 'torch>={TESTED['torch'][0]}'`"
    fix = f"Run `pip uninstall torch`, and then {install}."
    if torch.fault:
        yield Finding("torch", "error", f"`import torch` fails: {torch.fault}.", fix)
    elif not torch.version:
        fix = f"Activate the environment that has it, or {install}."
        yield Finding("torch", "error", "torch is not installed in this environment.", fix)
    else:
        yield from _release("torch", torch.version, fix)
        is_too_old = parse_version(torch.version) < parse_version(TESTED["torch"][0])
        has_no_cache = INDUCTOR_CACHE in facts.host.build_cache_faults  # which its import makes
        if torch.seam_fault and not (is_too_old or has_no_cache):
            problem = f"inductor_rocm cannot extend torch {torch.version}: {torch.seam_fault}."
            fix = f"Upgrade inductor_rocm, or install torch {' or '.join(TESTED['torch'])}."
            yield Finding("seam", "error", problem, fix)


def _release(name: str, version: str, fix: str) -> Iterator[Finding]:
    if parse_version(version) < parse_version(oldest := TESTED[name][0]):
        problem = f"{name} is {version}, and inductor_rocm needs {oldest} or later."
        yield Finding(name, "error", problem, fix)
    elif not is_tested(name, version):
        yield Finding(
            "untested",
            "warning",
            f"inductor_rocm has not been tested with {name} {version}.",
            f"Run `inductor-rocm selftest`, or install one of {', '.join(TESTED[name])}.",
        )


def torch_build(facts: Facts) -> Iterator[Finding]:
    torch, driver = facts.torch, facts.driver
    if not torch.version or torch.hip or not driver.has_gpu:
        return
    if facts.gpus and not driver.nodes:  # an NVIDIA machine with some AMD chip for its display
        return
    archs = ", ".join(sorted({node.arch for node in driver.nodes} - {""}))
    yield Finding(
        "torch-build",
        "warning" if facts.gpus else "error",
        f"torch {torch.version} is a {'CUDA' if torch.cuda else 'CPU'} build, which cannot use "
        f"this machine's AMD GPU{f' ({archs})' if archs else ''}.",
        f"Run `pip uninstall torch {' '.join(facts.host.tritons) or 'triton'}`, and "
        f"{GET_ROCM_TORCH}. Install torchvision and the like in the same command, since their "
        "builds on PyPI bring back torch for CUDA.",
    )


def triton(facts: Facts) -> Iterator[Finding]:
    host, version = facts.host, facts.triton.version
    if not facts.torch.version:  # torch brings its own
        return
    pin = host.triton_pin or f"{TRITON}>={TESTED['triton'][0]}"
    uninstall = f"`pip uninstall {' '.join(host.tritons)}`, and then " * bool(host.tritons)
    is_rocms = bool(facts.torch.hip) and not ON_WINDOWS  # there, Triton comes from PyPI
    source = " with the `--index-url` or `--find-links` that torch came from"
    fix = f"Run {uninstall}`pip install '{pin}'`{source * is_rocms}."
    if facts.triton.fault:
        yield Finding("triton", "error", f"`import triton` fails: {facts.triton.fault}.", fix)
    elif not version:
        yield Finding("triton", "error", "Triton is not installed.", fix)
    elif re.search("[=~]=", pin) and parse_version(version) != parse_version(pin):
        problem = f"Triton is {version}, but torch {facts.torch.version} was built for {pin}."
        yield Finding("triton", "error", problem, fix)
    elif "amd" not in facts.triton.backends and (facts.torch.hip or not facts.gpus):
        yield Finding("triton", "error", f"Triton {version} has no AMD back end.", fix)
    else:
        yield from _release("triton", version, fix)
        names, wanted = " and ".join(host.tritons), re.split(r"[^\w-]", pin)[0]
        if len(host.tritons) > 1:
            problem = f"{names} are installed, and each writes over the other's files."
            yield Finding("triton", "warning", problem, fix)
        elif facts.torch.hip and host.triton_pin and names not in ("", wanted):
            problem = f"{names} is installed in place of {wanted}, which torch was built for."
            yield Finding("triton", "warning", problem, fix)


def host_compiler(facts: Facts) -> Iterator[Finding]:
    host = facts.host
    if host.c_fault and (facts.gpus or facts.driver.has_gpu):  # the emulator needs none
        if host.c_compiler and not host.has_python_headers:
            release = "{}.{}".format(*parse_version(host.python))
            fix = (
                f"Install Python's headers: `apt install python{release}-dev`, or "
                f"`dnf install python{release}-devel`."
            )
        else:
            fix = (
                "Run `apt install build-essential python3-dev` or `dnf install gcc-c++ "
                "python3-devel`. If CC is set, it must name one program, with no arguments."
            )
        problem = f"Triton needs a C compiler to launch kernels, and {host.c_fault}."
        yield Finding("host-compiler", "error", problem, fix)
    elif not host.cpp_compiler:
        yield Finding(
            "host-compiler",
            "warning",
            "There is no C++ compiler, which Inductor needs for any part of a model on the CPU.",
            "Install Visual Studio's build tools, and work in their developer shell."
            if ON_WINDOWS
            else "Run `apt install g++` or `dnf install gcc-c++`, or set CXX.",
        )


def emulation(facts: Facts) -> Iterator[Finding]:
    if facts.triton.version and not (facts.has_clang or facts.gpus or facts.driver.has_gpu):
        problem = "There is no clang for AMD targets, so HIP kernels cannot be emulated."
        fix = "Install the `offline` extra, or set ROCM_PATH to a ROCm installation."
        yield Finding("hip-compiler", "warning", problem, fix)


def settings(facts: Facts) -> Iterator[Finding]:
    host = facts.host
    if host.option_fault:
        problem = f"Every compile will fail: {host.option_fault}"
        yield Finding("options", "error", problem, "Correct that variable, or unset it.")
    elif facts.gpus and (name := unquoted(host.variables.get("INDUCTOR_ROCM_ARCH", ""))):
        target = parse_arch(name)
        if target and all(gpu.arch != target.arch for gpu in facts.gpus):
            arch = target.arch
            problem = f"INDUCTOR_ROCM_ARCH names {arch}, so a compile for any GPU here will fail."
            yield Finding("options", "error", problem, f"Run {unset('INDUCTOR_ROCM_ARCH')}.")
    if host.variables.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"):
        problem = "TRITON_INTERPRET is set, so Triton builds no kernels."
        yield Finding("options", "error", problem, f"Run {unset('TRITON_INTERPRET')}.")


def misspelt_variables(facts: Facts) -> Iterator[Finding]:
    names = ", ".join(name for name in OUR_VARIABLES if name != OPTIONS)
    for name, meant in facts.host.unknown_variables.items():
        fix = f"Did you mean {meant}?" if meant else f"Run {unset(name)}. Ours are {names}."
        yield Finding("options", "warning", f"{name} is set, but nothing reads it.", fix)


def switch(facts: Facts) -> Iterator[Finding]:
    host = facts.host
    if is_off(host.variables.get(ENABLE, "")):
        return
    or_else = "or call `inductor_rocm.enable()` in the program."
    if host.variables.get(AUTOLOAD, "1") != "1":
        problem = f"{ENABLE} has no effect, since {AUTOLOAD} keeps torch from loading us."
        yield Finding("switch", "error", problem, f"Run {unset(AUTOLOAD)}, {or_else}")
    elif not host.has_autoload:
        problem = f"{ENABLE} has no effect, since pip has not registered this package with torch."
        yield Finding("switch", "error", problem, f"Install it again with pip, {or_else}")


def cache(facts: Facts) -> Iterator[Finding]:
    for variable, fault in facts.host.build_cache_faults.items():
        problem = f"Built kernels cannot be stored, so a new compile will fail: {fault}."
        yield Finding("cache", "error", problem, f"Set {variable} to a directory of your own.")
    found = facts.host.cache
    if found.fault:
        problem = f"Tuning results cannot be kept in {found.directory}: {found.fault}."
        yield Finding("cache", "warning", problem, MOVE_IT)
    if found.unusable:
        problem = f"{found.unusable} of the cache's entries cannot be used."
        yield Finding("cache", "warning", problem, "`inductor-rocm cache verify` says what to do.")
