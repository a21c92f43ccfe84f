"""The wait for a model's first call, with stock Inductor and with our backend.

Each compile has a process of its own, and one runs at a time. A cold one starts from empty caches,
and a warm one from those that the cold one left. Needs `pip install transformers diffusers gguf`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import would make forking unsafe

import torch
from common import describe_machine, import_before_forking, in_child
from models_suite import SUITE, Setup, build
from torch._inductor import config

from inductor_rocm.support.tables import format_table

BACKENDS = {"stock": "inductor", "ours": "inductor_rocm"}
STARTS = ("cold", "warm")
APART = "dlrm"  # stock takes so little time that a ratio says nothing

Times = Mapping[tuple[str, str], float]  # by the start and the compiler


def first_call(name: str, setup: Setup, backend: str, caches: Path, device: str = "cuda") -> float:
    """The time includes importing the backend, and starting Inductor's workers."""
    for cache in ("torchinductor", "triton", "inductor_rocm"):  # as `models.py` names them
        os.environ[f"{cache.upper()}_CACHE_DIR"] = str(caches / cache)
    work = build(name, setup, device)
    work.run(work.model)[0].cpu()  # which loads the libraries
    work.rewind()
    start = time.perf_counter()
    work.run(torch.compile(work.model, backend=backend, dynamic=False))[0].cpu()
    return time.perf_counter() - start


def measure(name: str, setup: Setup, caches: Path, starts: Sequence[str]) -> Times:
    times = {}
    for start in starts:
        for compiler, backend in BACKENDS.items():
            seconds = in_child("fork", first_call, name, setup, backend, caches / name / compiler)
            times[start, compiler] = seconds
            print(f"{name}, {start}, {compiler}: {seconds:.1f} s", flush=True)
    return times


def report(results: Mapping[str, Times], starts: Sequence[str] = STARTS) -> str:
    def ratio(name: str, start: str) -> float:
        return results[name][start, "ours"] / results[name][start, "stock"]

    def cell(name: str, start: str) -> str:
        stock, ours = (results[name][start, compiler] for compiler in BACKENDS)
        return f"{ours:.1f} / {stock:.1f} = {ratio(name, start):.2f}"

    rows = [[name, *(cell(name, start) for start in starts)] for name in results]
    if names := [name for name in results if name != APART]:
        means = (statistics.geometric_mean(ratio(x, start) for x in names) for start in starts)
        rows.append([f"geometric mean without {APART}", *(f"{mean:.2f}" for mean in means)])
    return format_table(["model", *(f"{start}: ours / stock (s)" for start in starts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(SUITE)}")
    parser.add_argument("--cores", type=int, help="use only so many of the host's cores")
    parser.add_argument("--cold", action="store_true", help="leave out the warm starts")
    parser.add_argument("--layers", type=int, help="cut the transformers to this depth")
    parser.add_argument("--caches", type=Path, help="leave the caches here, for `models.py`")
    args = parser.parse_args()
    if args.caches and any((args.caches / name).exists() for name in args.models or SUITE):
        parser.error(f"{args.caches} has an earlier run's caches: name an empty folder")
    if unknown := set(args.models) - set(SUITE):
        parser.error(f"unknown model {min(unknown)!r}: choose from {', '.join(SUITE)}")
    if any(count is not None and count < 1 for count in (args.cores, args.layers)):
        parser.error("--cores and --layers must be at least 1")
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[: args.cores])
    config.compile_threads = min(config.compile_threads, len(cores))  # it has counted them all
    import_before_forking()
    print(in_child("fork", describe_machine), flush=True)
    torch.backends.cudnn.allow_tf32 = False  # as in `models.py`, or it could not use these caches
    setup, starts = Setup(torch.bfloat16, args.layers), STARTS[:1] if args.cold else STARTS
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        caches = (args.caches or Path(empty)).absolute()
        results = {name: measure(name, setup, caches, starts) for name in args.models or SUITE}
        print(report(results, starts))


if __name__ == "__main__":
    main()
