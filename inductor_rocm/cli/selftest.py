"""`inductor-rocm selftest`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import psutil

from inductor_rocm.cli import arguments
from inductor_rocm.errors import InvalidValue, MissingDependency, NoGpu, hint
from inductor_rocm.heuristics.targets import GIB, find_target
from inductor_rocm.runtime.processes import unwinding_on_termination
from inductor_rocm.support.quantities import parse_seconds
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tools.doctor.facts import Facts, Gpu, gather
from inductor_rocm.tools.report_file import ReportFile
from inductor_rocm.tools.selftest.report import FORMAT, Report
from inductor_rocm.tools.selftest.results import Result
from inductor_rocm.tools.selftest.runner import Runner

_DEFAULT_ARCH = "gfx1100"
_MOST_JOBS = 8
_MOST_SECONDS = 86400
_HOST_BYTES, _GPU_BYTES = 3 * GIB, 2 * GIB  # that are set aside for each worker


def register(commands: Any) -> None:
    summary = "check each of our kernels against eager, time it, and write a report for a bug"
    parser = commands.add_parser("selftest", help=summary, description=summary)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help="such as gemm or gemm/fp8; the default is all")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpu", type=int, metavar="INDEX", help="the default is the first")
    where.add_argument("--arch", help=f"emulate this chip; without a GPU, {_DEFAULT_ARCH}")
    report = "inductor-rocm-selftest.json"
    add("--report", default=report, metavar="FILE", help=f"default: {report}")
    add("--jobs", type=int, help="processes that build at once; default: by cores and memory")
    add("--timeout", default="60", help="seconds until a kernel has hung; default: 60")
    add("--json", action="store_true", help="print the report in place of the table")
    parser.set_defaults(run=run)


@unwinding_on_termination()
def run(args: argparse.Namespace) -> int:
    if args.jobs is not None and args.jobs < 1:
        raise InvalidValue(f"invalid --jobs {args.jobs}: give 1 or more.")
    timeout = parse_timeout(args.timeout)
    target = find_target(_DEFAULT_ARCH if args.arch is None else args.arch)
    file = ReportFile(args.report, FORMAT)
    diagnosis = Diagnosis(facts := gather(routes=False))
    if advice := diagnosis.advice():
        print(f"{advice}\n", file=sys.stderr)
    try:
        if not (facts.torch.version and facts.triton.version):
            raise MissingDependency("selftest needs a torch and a Triton that work.")
        checks = _chosen(args.checks)
        gpu = None if args.arch else chosen_gpu(facts, args.gpu)
    except (MissingDependency, NoGpu) as error:
        file.create(Report(diagnosis, None, target.arch, []))
        raise type(error)(f"{error} {args.report} describes the machine.") from None
    report = Report(diagnosis, gpu, gpu.arch if gpu else target.arch, checks)
    file.create(report)
    print(f"Running {len(checks)} checks, {report.where} ...", file=sys.stderr)

    def on_result(result: Result) -> None:
        report.results[result.check] = result
        file.update(report)
        print(f"  {result.check}: {result.status}", file=sys.stderr)

    cores = len(psutil.Process().cpu_affinity())
    where = f"cuda:{gpu.index}" if gpu else target.product
    jobs = min(args.jobs or _default_jobs(cores, gpu), len(checks))
    try:
        Runner(where, timeout=timeout, on_result=on_result).run(checks, jobs=jobs, cores=cores)
    finally:  # after an interruption too
        print(report.to_json() if args.json else report, flush=True)
        if file.fault:
            print(f"inductor-rocm: {file.fault}", file=sys.stderr)
        elif not args.json:
            print(f"The report is in {file.path}.")
    return 0 if report.ok and not file.fault else 1


def parse_timeout(text: str) -> float:
    with contextlib.suppress(InvalidValue):
        if 0 < (seconds := parse_seconds(text)) <= _MOST_SECONDS:
            return seconds
    raise InvalidValue(f"invalid --timeout {text}: give a time such as 90 or 2min, of up to a day.")


def _chosen(wanted: Sequence[str]) -> list[str]:
    from inductor_rocm.tools.selftest.checks import CHECKS

    wanted = [arguments.word(name) for names in wanted for name in names.split(",")]
    groups = {check: check.partition("/")[0] for check in CHECKS}
    for name in wanted:
        if name not in (valid := [*groups.values(), *CHECKS]):
            raise InvalidValue(
                f"unknown check {name!r}: {hint(name, valid)}The groups are "
                f"{', '.join(dict.fromkeys(groups.values()))}."
            )
    return [check for check in CHECKS if not wanted or check in wanted or groups[check] in wanted]


def chosen_gpu(facts: Facts, index: int | None) -> Gpu | None:
    """A machine whose AMD GPU cannot be used must not pass by way of the emulator."""
    emulate = f"`--arch {_DEFAULT_ARCH}` tests on the emulator."
    if index is not None and not 0 <= index < len(facts.gpus):
        raise InvalidValue(f"there is no GPU {index}: torch sees {len(facts.gpus)}. {emulate}")
    if not facts.gpus:
        if facts.driver.has_gpu or facts.torch.gpu_fault:
            raise NoGpu(f"torch cannot use this machine's GPU. {emulate}")
        return None
    gpu = facts.gpus[index or 0]
    if gpu.cus is None:
        raise NoGpu(f"we have no kernels for GPU {gpu.index}, a {gpu.arch}. {emulate}")
    return gpu


def _default_jobs(cores: int, gpu: Gpu | None) -> int:
    from inductor_rocm.runtime.memory import host_available_bytes

    on_gpu = (gpu.free_bytes or 0) // _GPU_BYTES if gpu else _MOST_JOBS
    return max(min(cores, _MOST_JOBS, host_available_bytes() // _HOST_BYTES, on_gpu), 1)
