"""`inductor-rocm demo`."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import json
import sys
from typing import Any

from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.options import parse_options
from inductor_rocm.support.dependencies import require_torch

_DEFAULT_ARCH = "gfx1100"


def register(commands: Any) -> None:
    summary = (
        "compile a small transformer, run it on the GPU or emulated, and check it against eager"
    )
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--arch", help=f"emulate this chip; the default is the GPU, or {_DEFAULT_ARCH} without one"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = parse_options({"arch": args.arch})
    require_torch()
    import torch

    from inductor_rocm.backend import compile_with
    from inductor_rocm.compat.compiled import CompiledGraph
    from inductor_rocm.runtime.gpu import GpuRuntime
    from inductor_rocm.testing.accuracy import accuracy
    from inductor_rocm.tools.decoder import DecoderLayer
    from inductor_rocm.tools.explain.build import build_report

    seeks_gpu = options.arch is None and torch.cuda.is_available()
    gpu = GpuRuntime.of(torch.device("cuda")) if seeks_gpu else None
    target = gpu.target if gpu else options.arch or find_target(_DEFAULT_ARCH)
    device, emulated = gpu.device if gpu else "cpu", gpu is None
    if emulated:
        options = dataclasses.replace(options, arch=target)
    where = f"emulated for {target.arch}" if emulated else f"run on the {target.product}"
    print(f"Compiling a transformer layer with an int4 weight, to be {where} ...", file=sys.stderr)

    torch.manual_seed(0)
    model = DecoderLayer(width=128, hidden=256, head_size=32).half()
    model.pack("int4", "down")
    x = torch.randn(2, 64, 128).half()
    graphs: list[CompiledGraph] = []
    with torch.no_grad():
        reference = copy.deepcopy(model).double()(x.double())
        model, x = model.to(device), x.to(device)
        compiled = torch.compile(
            model,
            backend=lambda module, inputs: compile_with(options, module, inputs, graphs.append),
        )
        check = accuracy(compiled(x).cpu(), model(x).cpu(), reference)
    report = build_report(target, graphs, sum(t.nbytes for t in (x, *model.parameters())))

    if args.json:
        result = {"ok": check.ok, "emulated": emulated, **dataclasses.asdict(check)}
        print(json.dumps(result | report.to_dict(), indent=2))
    else:
        verdict = "matches" if check.ok else "DOES NOT MATCH"
        print(f"{report}\n\nThe output, {where}, {verdict} eager: {check}.")
    return 0 if check.ok else 1
