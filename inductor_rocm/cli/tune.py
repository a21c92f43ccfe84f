"""`inductor-rocm tune`: fill the cache ahead of time, for shapes or for a model."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from inductor_rocm.cache import render, schema
from inductor_rocm.cache.entry import Entry
from inductor_rocm.cli import arguments
from inductor_rocm.errors import InvalidValue
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS
from inductor_rocm.options import parse_options
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.support.environment import redacted
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.model_file import MODEL_HELP, load_model


def register(commands: Any) -> None:
    summary = "tune GEMM shapes or a model on this GPU, so that a later compile times nothing"
    parser = commands.add_parser("tune", help=summary, description=summary)
    parser.add_argument(
        "subjects",
        nargs="+",
        metavar="SHAPE|FILE.py:FUNCTION",
        help=f"MxNxK or BATCHxMxNxK; or {MODEL_HELP}, on the GPU",
    )
    shapes = parser.add_argument_group("for shapes")
    shapes.add_argument(
        "--dtype", type=arguments.dtype, choices=ITEM_BYTES, default="fp16", help="default: fp16"
    )
    shapes.add_argument(
        "--layout",
        type=arguments.word,
        choices=LAYOUTS,
        default="rc",
        help="A then B, each row- or column-major; the default, rc, is nn.Linear's",
    )
    shapes.add_argument("--bias", action="store_true", help="add a bias vector")
    parser.add_argument("--backward", action="store_true", help="tune a model's training step")
    parser.add_argument("--quick", action="store_true", help="tune='quick'; the default is 'full'")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments.add_option_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    shapes = [_shape(subject) for subject in args.subjects if ":" not in subject]
    require_torch()
    options = parse_options({"tune": "quick" if args.quick else "full", **dict(args.option)})
    if options.tune == "off":
        raise InvalidValue("with tune='off' there is nothing to do. Leave that option out.")
    from inductor_rocm.ops.gemm.shapes import dense_problem
    from inductor_rocm.tools.ahead import AheadOfTime

    tuning = AheadOfTime(options)
    kind = args.dtype, args.layout, args.bias, tuning.target.chip.fp8_family
    problems = [dense_problem(shape, *kind) for shape in shapes]
    entries = tuning.problems(problems)
    with contextlib.redirect_stdout(sys.stderr):
        for name in (subject for subject in args.subjects if ":" in subject):
            entries += tuning.model(*load_model(name), backward=args.backward)
    _print(entries, as_json=args.json)
    return 0 if all(entry.best for entry in entries) else 1


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(arguments.sizes(text))
    if len(sizes) not in (3, 4):
        raise InvalidValue(
            f"{text!r} is neither a shape nor a model. Give positive sizes, such as 2048x4096x4096 "
            "for M, N and K, or file.py:function."
        )
    return sizes


def _print(entries: list[Entry], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([render.entry_as_dict(entry) for entry in entries], indent=2))
        return
    rows = [render.summary_as_row(schema.entry_id(entry.key), entry) for entry in entries]
    print(format_table(render.LIST_HEADER, rows) if rows else "The model has nothing to tune.")
    for entry in entries:
        if entry.reason:
            reason = redacted(entry.reason)
            print(f"{entry.key.problem}: {entry.status.value}: {reason}", file=sys.stderr)
