"""Run PyTorch's test_torchinductor.py through our backend, and list where it differs from stock.

docs/internals/upstream-tests.md describes it. It needs micromamba, to fetch the file.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from upstream import journal
from upstream.differences import KNOWN, Kind

from inductor_rocm.runtime.processes import python_environment

# No wheel has PyTorch's tests. This is the last of conda-forge's builds that has them.
PACKAGE = "pytorch=2.8.0=cpu_generic_py311_h63106fc_0"
FILE = "info/test/test/inductor/test_torchinductor.py"
ROUTES = ("gfx1101", "gfx942", "gfx1101-hip")


def fetch(folder):
    packages = folder / "packages"
    if not any(packages.glob(f"**/{FILE}")):
        command = ["micromamba", "create", "--quiet", "--yes", "--no-deps"]
        command += ["--prefix", folder / "pytorch", "--channel", "conda-forge", PACKAGE]
        try:
            subprocess.run(command, env=os.environ | {"CONDA_PKGS_DIRS": str(packages)}, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"micromamba could not fetch PyTorch's tests: {error}")
    return next(packages.glob(f"**/{FILE}"))


def run(file, route, args, only=None, *, lenient=False):
    """Run what the route's journal lacks, in as many processes as it takes. Return the journal."""
    path = args.folder / f"{route}{'-lenient' * lenient}.jsonl"
    arch, _, kernels = route.partition("-")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-c", os.devnull, "--tb=short"]
    command += ["-p", "upstream.plugin", "-p", "no:cacheprovider", "-p", "no:logging"]
    command += [f"--rootdir={file.parent}", f"--journal={path}", f"--seconds={args.timeout}", file]
    command += [f"--rocm-arch={arch}"] * (route != "stock") + ["--lenient"] * lenient
    command += [f"--only={json.dumps(only)}"] if only is not None else ["-k", args.k]
    variables = {k: v for k, v in python_environment().items() if "INDUCTOR_ROCM_" not in k}
    variables |= {"INDUCTOR_ROCM_KERNELS": kernels or "auto", "CUDA_VISIBLE_DEVICES": ""}
    while only is None or set(only) - set(journal.read(path)):
        before = len(journal.read(path))
        print(f"{path.stem}: {before} tests are done ...", file=sys.stderr)
        with tempfile.TemporaryDirectory() as work, open(path.with_suffix(".log"), "a") as log:
            done = subprocess.run(command, cwd=work, env=variables, stdout=log, stderr=log)
        if done.returncode == 5:  # nothing is left
            break
        if len(journal.read(path)) == before:
            sys.exit(f"pytest could run no test: see {log.name}")
    return journal.read(path)


def differences(ours, stock):
    """The tests that stock passes, and that we do not."""
    passes = [test for test, result in stock.items() if result.outcome == "passed"]
    return sorted(test for test in passes if test in ours and ours[test].outcome != "passed")


def report(route, ours, stock, lenient):
    """Print the route's outcome, and return how many differences have no good reason."""
    counts = collections.Counter(result.outcome for result in ours.values())
    found = differences(ours, stock)
    totals = ", ".join(f"{counts[each]} {each}" for each in ("passed", "skipped", "failed"))
    print(f"{route}: {totals}. Stock passes {len(found)} of those that did not pass.")
    faults = 0
    for test in found:
        again = lenient.get(test)
        if test in KNOWN and KNOWN[test].kind is Kind.ONLY_INSPECTS:
            print(f"  {test}: {KNOWN[test].reason}")
        elif again and again.outcome == "passed":
            print(f"  {test}: {KNOWN[test].reason}" + f" ({again.detail})" * bool(again.detail))
        else:
            faults += 1
            print(f"  {test}: UNEXPLAINED: {(again or ours[test]).detail}")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="keeps the file, the journals and the logs")
    parser.add_argument("--routes", nargs="+", default=ROUTES, help="each is ARCH or ARCH-hip")
    parser.add_argument("-k", default="", help="chooses tests, as pytest's does")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each test")
    args = parser.parse_args()
    args.folder = args.folder.absolute()
    args.folder.mkdir(parents=True, exist_ok=True)
    file, faults = fetch(args.folder), 0
    for route in args.routes:
        ours = run(file, route, args)
        stock = run(file, "stock", args, [t for t, r in ours.items() if r.outcome != "passed"])
        rerun = {test for test, known in KNOWN.items() if known.kind is not Kind.ONLY_INSPECTS}
        known = [test for test in differences(ours, stock) if test in rerun]
        faults += report(route, ours, stock, run(file, route, args, known, lenient=True))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
