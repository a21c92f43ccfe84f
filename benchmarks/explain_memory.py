"""`explain`'s peak memory for the suite's models, beside the peak that `models.py` measured.

It needs no GPU: give it the models.json of an earlier run. `explain` leaves out the workspaces of
the BLAS libraries, which differ between the vendors, so the measured ones are added to its figure.
It is asked twice: as if our templates won every race, and as if the libraries did.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from models_suite import Setup, build

import inductor_rocm
from inductor_rocm.support.tables import format_table

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ALLOWED = 0.1


class _Estimated(Exception):
    """It ends the step, whose remainder needs real tensors."""


def estimate(name: str, setup: Setup, arch: str, tune: str) -> int:
    work = build(name, setup, "cpu" if "train" in name else "meta")  # `meta` has no autocast

    def explain(*args: Any, **kwargs: Any) -> None:
        trains = torch.is_grad_enabled()
        report = inductor_rocm.explain(
            work.model, args, kwargs, backward=trains, arch=arch, tune=tune
        )
        # `explain` knows of no optimizer. AdamW keeps two numbers for each weight.
        moments = 2 * sum(each.nbytes for each in work.model.parameters()) * (name == "gpt2-train")
        raise _Estimated(report.peak_bytes + moments)

    try:
        work.run(explain)
    except _Estimated as done:
        return done.args[0]
    raise AssertionError(f"{name} never called its model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path, metavar="models.json")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all in that file")
    parser.add_argument("--arch", default="gfx942")
    args = parser.parse_args()
    document = json.loads(args.measured.read_bytes())
    setup = Setup(_DTYPES[document["settings"]["dtype"]], document["settings"]["layers"])
    rows, worst = [], 0.0
    for name in args.models or document["results"]:
        if "peak_bytes" in (run := document["results"][name].get("ours", {})):
            measured, workspaces = run["peak_bytes"], run["workspace_bytes"]
            both = [
                estimate(name, setup, args.arch, tune) + workspaces for tune in ("quick", "off")
            ]
            worst = max(worst, min(abs(each / measured - 1) for each in both))
            cells = (f"{each >> 20} ({each / measured - 1:+.1%})" for each in both)
            rows.append([name, measured >> 20, workspaces >> 20, *cells])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = "model", "measured, MiB", "of that, workspaces", "explain", "with the libraries"
    print(format_table(header, rows))
    return not rows or worst > _ALLOWED


if __name__ == "__main__":
    sys.exit(main())
