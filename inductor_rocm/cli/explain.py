"""`inductor-rocm explain`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from inductor_rocm.cli import arguments
from inductor_rocm.options import parse_options
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.tools.explain.explain import explain
from inductor_rocm.tools.model_file import MODEL_HELP, load_model


def register(commands: Any) -> None:
    summary = "build a model's kernels for an AMD chip and report on them; nothing is run"
    parser = commands.add_parser("explain", help=summary, description=summary)
    parser.add_argument("model", metavar="FILE.py:FUNCTION", help=MODEL_HELP)
    parser.add_argument("--arch", help="a target (gfx1100) or a card ('RX 7800 XT')")
    parser.add_argument("--backward", action="store_true", help="cover a training step")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--code", action="store_true", help="add each kernel's source and assembly")
    arguments.add_option_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_torch()
    options = dict(args.option) | ({"arch": args.arch} if args.arch is not None else {})
    parse_options(options)  # fail before a large model is loaded
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints must not spoil the JSON
        report = explain(*load_model(args.model), backward=args.backward, **options)
    if args.json:
        print(json.dumps(report.to_dict(code=args.code), indent=2))
        return 0
    print(report)
    for kernel in report.kernels if args.code else ():
        print(f"\n# {kernel.name}\n{kernel.source}\n{kernel.assembly}")
    return 0
