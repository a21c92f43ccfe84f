"""`inductor-rocm explain`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from inductor_rocm.cli import arguments
from inductor_rocm.errors import InvalidValue, hint
from inductor_rocm.heuristics.config import WEIGHT_BITS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import parse_options
from inductor_rocm.runtime.processes import unwinding_on_termination
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.tools.explain.explain import amd_target, explain
from inductor_rocm.tools.explain.model import Report
from inductor_rocm.tools.model_file import MODEL_HELP, load_model
from inductor_rocm.tools.named import configs
from inductor_rocm.tools.named.report import NamedReport

_FOR_NAMED = ("tokens", "batch", "dtype", "weights", "all_layers")


def register(commands: Any) -> None:
    summary = "build a model's kernels for an AMD chip and report on them; nothing is run"
    parser = commands.add_parser("explain", help=summary, description=summary)
    parser.add_argument(
        "model",
        metavar="FILE.py:FUNCTION|hf:NAME",
        help=f"{MODEL_HELP}; or the name or folder of a model of transformers or diffusers",
    )
    parser.add_argument("--arch", help="a target (gfx1100) or a card ('RX 7800 XT')")
    parser.add_argument("--backward", action="store_true", help="cover a training step")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--code", action="store_true", help="add each kernel's source and assembly")
    arguments.add_option_argument(parser)
    add = parser.add_argument_group("for hf:NAME").add_argument
    add("--tokens", type=arguments.count, help="of the prompt and the cache, or of a latent")
    add("--batch", type=arguments.count, help="default: 1")
    add("--dtype", type=arguments.dtype, choices=("fp16", "bf16", "fp32"), help="default: its own")
    add("--weights", metavar="FORMAT", help="store linear layers so, as in q4_k, int4 or fp8")
    add("--all-layers", action="store_true", help="build every layer, which takes minutes")
    parser.set_defaults(run=run)


@unwinding_on_termination()
def run(args: argparse.Namespace) -> int:
    require_torch()
    options = dict(args.option) | ({"arch": args.arch} if args.arch is not None else {})
    target = parse_options(options).arch  # fail before a large model is loaded
    report: Report | NamedReport
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints must not spoil the JSON
        if configs.is_named(args.model):
            report = _explain_named(args, target, options)
        elif flag := next((name for name in _FOR_NAMED if getattr(args, name)), None):
            raise InvalidValue(
                f"--{flag.replace('_', '-')} is for a model that is named as hf:NAME. A function "
                "of yours makes its own model and inputs."
            )
        else:
            report = explain(*load_model(args.model), backward=args.backward, **options)
    if args.json:
        print(json.dumps(report.to_dict(code=args.code), indent=2))
        return 0
    print(report)
    parts = (
        [phase.report for phase in report.phases] if isinstance(report, NamedReport) else [report]
    )
    for kernel in (kernel for part in parts for kernel in part.kernels if args.code):
        print(f"\n# {kernel.name}\n{kernel.source}\n{kernel.assembly}")
    return 0


def _explain_named(
    args: argparse.Namespace, target: Target | None, options: Mapping[str, Any]
) -> NamedReport:
    import torch

    from inductor_rocm.tools.named.explain import Question, answer

    if args.backward:
        raise InvalidValue("hf:NAME covers inference. For --backward, give file.py:function.")
    weights = None if args.weights is None else _format(args.weights)
    target = target or amd_target({torch.device("cuda")} if torch.cuda.is_available() else set())
    config, part = configs.read(args.model)
    question = Question(
        config, target, args.tokens, args.batch or 1, args.dtype, weights, args.all_layers, options
    )
    report = answer(question, in_parallel=(os.cpu_count() or 1) > 1)
    if part:
        report.notes.append(
            f"This is the pipeline's {part} alone. Its text encoders and its VAE take memory too."
        )
    return report


def _format(text: str) -> str:
    formats = {arguments.word(name): name for name in WEIGHT_BITS}
    if (word := arguments.word(text)) in formats:
        return formats[word]
    if word.rpartition("-")[0] in formats and word[-3:] in ("k-s", "k-m", "k-l"):
        raise InvalidValue(
            f"a {text} file mixes several formats. Most of it is `--weights {formats[word[:-2]]}`."
        )
    raise InvalidValue(
        f"unknown format {text!r}: {hint(text, WEIGHT_BITS)}They are {', '.join(WEIGHT_BITS)}."
    )
