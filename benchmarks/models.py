"""Whole models in eager, with stock Inductor, with its max-autotune, and with our backend.

It writes models.json, models.txt and models.svg. Needs `pip install transformers diffusers
gguf matplotlib`.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import models_report
import torch
from common import describe_machine, in_child
from models_measure import Method, Run, measure
from models_suite import SUITE, Setup
from turns import share_cores

from inductor_rocm.tools.compare.plan import COMPILERS

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(SUITE)}")
    add("--compilers", nargs="+", choices=[*COMPILERS, models_report.FULL], default=list(COMPILERS))
    add("--dtype", choices=_DTYPES, default="bf16")
    add("--layers", type=int, help="cut the transformers to this depth, which compiles sooner")
    add("--no-capture", action="store_true", help="launch each kernel from Python")
    add("--jobs", type=int, default=1, help="models compiled at once, which slows first calls")
    add("--caches", type=Path, help="keep the caches here; default: start with empty ones")
    add("--profile", action="store_true", help="list each run's kernels too")
    add("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    if unknown := set(args.models) - set(SUITE):
        parser.error(f"unknown model {min(unknown)!r}: choose from {', '.join(SUITE)}")
    if args.jobs < 1 or (args.layers is not None and args.layers < 1):
        parser.error("--jobs and --layers must be at least 1")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs `pip install matplotlib`")
    return args


def measure_apart(name: str, method: Method) -> dict[str, Run]:
    try:
        return in_child("spawn", measure, name, method)
    except Exception as error:  # a model that is too large, or a crash, does not end the rest
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
        return {compiler: {"failure": failure} for compiler in method.compilers}


def main() -> int:
    args = parse_arguments()
    machine = describe_machine()
    print(machine, flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    share_cores(args.jobs)
    settings = {name: getattr(args, name) for name in ("dtype", "layers", "no_capture", "jobs")}
    settings["kept_caches"] = args.caches is not None

    names, results = args.models or list(SUITE), {}
    with tempfile.TemporaryDirectory() as empty, ThreadPoolExecutor(args.jobs) as pool:
        folder = (args.caches or Path(empty)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        setup = Setup(_DTYPES[args.dtype], args.layers)
        method = Method(
            setup, args.compilers, not args.no_capture, args.profile, args.jobs > 1, folder
        )
        pending = {pool.submit(measure_apart, name, method): name for name in names}
        for done in as_completed(pending):
            results[pending[done]] = done.result()
            results = {name: results[name] for name in names if name in results}
            document = {"machine": machine, "settings": settings, "results": results}
            (args.output / "models.json").write_text(json.dumps(document, indent=1))

    runs = {f"{name}, {by}": run for name, each in results.items() for by, run in each.items()}
    for title, run in runs.items():
        if "kernels" in run:
            print(f"\n{title}\n{models_report.kernel_table(run['kernels'][:12])}")
    table = models_report.table(results)
    print(f"\n{table}")
    (args.output / "models.txt").write_text(f"{machine}\n{table}\n")
    models_report.plot(results, machine, args.output / "models.svg")
    return any("failure" in run for run in runs.values())


if __name__ == "__main__":
    sys.exit(main())
