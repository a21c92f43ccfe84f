"""`inductor-rocm compare`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from inductor_rocm.cli import arguments
from inductor_rocm.cli.selftest import chosen_gpu, parse_timeout
from inductor_rocm.errors import InvalidValue, MissingDependency, NoGpu, hint
from inductor_rocm.options import parse_options
from inductor_rocm.runtime.processes import unwinding_on_termination
from inductor_rocm.support.environment import redacted
from inductor_rocm.tools.compare import plan
from inductor_rocm.tools.compare.report import FORMAT, Comparison, Report, Run
from inductor_rocm.tools.compare.runner import Runner
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tools.doctor.facts import gather
from inductor_rocm.tools.model_file import MODEL_HELP
from inductor_rocm.tools.report_file import ReportFile

_OTHERS = [name for name in plan.COMPILERS if name != "ours"]


def register(commands: Any) -> None:
    summary = "time a model in eager, with stock Inductor and with us, and write a report"
    parser = commands.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="FILE.py:FUNCTION",
        help=f"{MODEL_HELP}, on the GPU; or one of ours; default: {', '.join(plan.BUILT_IN)}",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpu", type=int, metavar="INDEX", help="the default is the first")
    where.add_argument("--arch", help="emulate this chip, which compares errors and no times")
    add(
        "--against",
        default="eager,stock",
        metavar="NAMES",
        help=f"any of {', '.join(_OTHERS)}, with commas between; default: eager,stock",
    )
    add("--backward", action="store_true", help="add the backward pass of your model")
    add("--capture", action="store_true", help="time each step as one captured graph")
    add("--report", default=f"{FORMAT}.json", metavar="FILE", help=f"default: {FORMAT}.json")
    add("--timeout", default="30min", help="until one compiler's run has hung; default: 30min")
    add("--json", action="store_true", help="print the report in place of the table")
    arguments.add_option_argument(parser)
    parser.set_defaults(run=run)


@unwinding_on_termination()
def run(args: argparse.Namespace) -> int:
    models = [*dict.fromkeys(map(_model, args.models or plan.BUILT_IN))]
    compilers, timeout = _compilers(args.against), parse_timeout(args.timeout)
    options = dict(args.option) | ({"arch": args.arch} if args.arch is not None else {})
    target = parse_options(options).arch
    file = ReportFile(args.report, FORMAT)
    diagnosis = Diagnosis(facts := gather(routes=False))
    if advice := diagnosis.advice():
        print(f"{advice}\n", file=sys.stderr)
    if not (facts.torch.version and facts.triton.version):
        raise MissingDependency("compare needs a torch and a Triton that work.")
    gpu = None if args.arch and target else chosen_gpu(facts, args.gpu)
    if not (arch := gpu.arch if gpu else target and target.arch):
        raise NoGpu(
            "compare times models on a GPU, and PyTorch sees none. `--arch gfx1100` compares only "
            "their errors, on the emulator."
        )
    size = None
    if set(models) & set(plan.BUILT_IN):
        size = plan.size_for(gpu.free_bytes or gpu.memory_bytes) if gpu else plan.EMULATED
    settings = {
        "options": json.loads(json.dumps(options, default=str)),
        "backward": args.backward,
        "capture": args.capture,
        "size": size and size._asdict(),
    }
    comparisons = [
        Comparison(model=_title(model), runs=dict.fromkeys(compilers, Run())) for model in models
    ]
    report = Report(
        diagnosis=diagnosis, gpu=gpu, arch=arch, settings=settings, comparisons=comparisons
    )
    try:
        _fill(report, models, file, size, timeout)
    finally:  # after an interruption too
        if any(run.has_ended for each in comparisons for run in each.runs.values()):
            print(report.to_json() if args.json else report, flush=True)
            if file.fault:
                print(f"inductor-rocm: {file.fault}", file=sys.stderr)
            elif not args.json:
                print(f"The report is in {file.path}.")
    return 0 if report.ok and not file.fault else 1


def _fill(
    report: Report, models: Sequence[str], file: ReportFile, size: plan.Size | None, timeout: float
) -> None:
    from tqdm import tqdm

    file.create(report)
    steps = sum(1 + len(each.runs) for each in report.comparisons)
    with tqdm(total=steps, unit="run", file=sys.stderr, leave=False) as bar:
        for model, comparison in zip(models, report.comparisons, strict=True):

            def on_start(name: str, title: str = comparison.model) -> None:
                bar.set_description(f"{title}, {name}")

            def on_end(traceback: str | None) -> None:
                if traceback:
                    bar.write(redacted(traceback), file=sys.stderr)
                file.update(report)
                bar.update()

            Runner(
                device=f"cuda:{report.gpu.index}" if report.gpu else "cpu",
                size=size,
                options=report.settings["options"],
                backward=report.settings["backward"],
                captures=report.settings["capture"],
                timeout=timeout,
                on_start=on_start,
                on_end=on_end,
            ).compare(model, comparison)


def _model(name: str) -> str:
    if ":" in name:
        return name
    known = {arguments.word(each): each for each in plan.BUILT_IN}
    if (word := arguments.word(name)) in known:
        return known[word]
    raise InvalidValue(
        f"unknown model {name!r}: {hint(name, plan.BUILT_IN)}Ours are {', '.join(plan.BUILT_IN)}. "
        "Name your own as file.py:function."
    )


def _title(model: str) -> str:
    """Without its folders, which are nobody's business in a report."""
    file, colon, function = model.rpartition(":")
    return f"{PurePath(file).name}{colon}{function}"


def _compilers(against: str) -> list[str]:
    names = [arguments.word(name) for name in against.split(",")]
    for name in names:
        if name not in plan.COMPILERS:
            raise InvalidValue(
                f"invalid --against {name!r}: {hint(name, _OTHERS)}The choices are "
                f"{', '.join(_OTHERS)}."
            )
    return [name for name in plan.COMPILERS if name in (*names, "ours")]
