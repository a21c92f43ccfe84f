"""`inductor-rocm configs`: the ranked GEMM configs for a chip and a shape, and why."""

from __future__ import annotations

import argparse
import json
import os
import re
from dataclasses import asdict, replace
from typing import Any

from inductor_rocm.dependencies import require_torch, require_triton
from inductor_rocm.errors import InvalidValue
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS
from inductor_rocm.heuristics.gemm import ranking
from inductor_rocm.heuristics.stages import pipeline, triton_release
from inductor_rocm.heuristics.targets import PRODUCTS, Target, find_target
from inductor_rocm.heuristics.tiles import Candidate, Ranking
from inductor_rocm.tables import format_bytes, format_table

_UNITS = {
    "matrix": "arithmetic",
    "lds": "LDS traffic",
    "loads": "loads from L2",
    "latency": "latency",
    "memory": "memory bandwidth",
}
_MAX_BUILD_PROCESSES = 8


def register(commands: Any) -> None:
    summary = "rank the GEMM configs for an AMD chip and a shape; needs no GPU"
    parser = commands.add_parser("configs", help=summary, description=summary)
    parser.add_argument("shape", nargs="?", metavar="SHAPE", help="MxNxK or BATCHxMxNxK")
    parser.add_argument("--arch", help="a target (gfx1100) or a product ('RX 7800 XT')")
    parser.add_argument("--dtype", choices=ITEM_BYTES, default="fp16", help="default: fp16")
    parser.add_argument("--weights", choices=["int8"], help="how B is stored, if not as --dtype")
    parser.add_argument(
        "--layout", choices=LAYOUTS, default="rc", help="as for `tune`; default: rc, nn.Linear's"
    )
    parser.add_argument("--top", type=int, default=8, help="how many; 0 for all; default: 8")
    compiler = parser.add_mutually_exclusive_group()
    compiler.add_argument("--triton", metavar="VERSION", help="default: the newest that we know")
    compiler.add_argument("--build", action="store_true", help="add the installed Triton's figures")
    parser.add_argument("--archs", action="store_true", help="list the targets and their products")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.archs:
        if args.shape or args.arch or args.build:
            raise InvalidValue("--archs lists every target. Leave it out to rank a shape.")
        _print_targets(as_json=args.json)
        return 0
    if args.shape is None or args.arch is None:
        raise InvalidValue(
            "give a shape and a chip, as in `inductor-rocm configs 4096x4096x4096 --arch gfx1100`. "
            "`inductor-rocm configs --archs` lists the chips."
        )
    if args.top < 0:
        raise InvalidValue(f"--top must be a count, or 0 for all, not {args.top}")
    target, sizes = find_target(args.arch), _sizes(args.shape)
    release = triton_release(_installed_triton() if args.build else args.triton)
    *batch, m, n, k = sizes
    problem = {"batch": batch[0] if batch else 1, "m": m, "n": n, "k": k}
    problem |= {name: getattr(args, name) for name in ("dtype", "weights", "layout")}
    triton = "{}.{}".format(*release)
    ranked = ranking(target, **problem, triton=triton)  # type: ignore[arg-type]
    shown = ranked.candidates[: args.top or None]
    rows = [_describe(target, ranked, candidate) for candidate in shown]
    if args.build:
        built = _build(target, sizes, args, [candidate.config for candidate in shown])
        rows = [row | {"built": figures} for row, figures in zip(rows, built, strict=True)]
    stages = pipeline(target.chip, "gemm", release)
    report = {
        "arch": target.arch,
        "product": target.product,
        **problem,
        "triton": triton,
        "max_stages": stages.max_stages,
        "max_stages_reason": stages.reason,
        "count": len(ranked.candidates),
        "configs": rows,
    }
    print(json.dumps(report, indent=2) if args.json else _as_text(report, sizes))
    return 0


def _sizes(text: str) -> list[int]:
    words = re.split("[xX×,]", text.strip())  # noqa: RUF001
    if len(words) not in (3, 4) or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", w) for w in words):
        raise InvalidValue(
            f"{text!r} is not a shape. Give positive sizes, such as 2048x4096x4096 for M, N and K."
        )
    return [int(word) for word in words]


def _describe(target: Target, ranked: Ranking, candidate: Candidate) -> dict[str, Any]:
    estimate, needs = ranked.estimate(candidate), candidate.shape.footprint
    busy = {unit: getattr(estimate, unit) / (target.clock_ghz * 1e3) for unit in _UNITS}
    rounds = estimate.workgroups / (candidate.shape.resident * target.processors)
    limit = _UNITS[max(busy, key=busy.__getitem__)]
    return {
        "config": asdict(candidate.config),
        "why": f"bound by {limit}; {estimate.workgroups} workgroups, {rounds:.2f}x a full chip",
        "estimate": {
            "us": round(estimate.clocks / (target.clock_ghz * 1e3), 1),
            "busy_us": {unit: round(us, 1) for unit, us in busy.items()},
            "workgroups": estimate.workgroups,
            "vgprs": needs.vgprs,
            "lds_bytes": needs.lds_bytes,
        },
    }


def _installed_triton() -> str:
    require_torch()
    require_triton()
    from inductor_rocm.compat import triton_build

    return triton_build.version()


def _build(
    target: Target, sizes: list[int], args: argparse.Namespace, configs: list[GemmConfig]
) -> list[dict[str, Any]]:
    """Build as the tuner does, in other processes, since the compiler may abort."""
    from inductor_rocm.ahead import dense_problem
    from inductor_rocm.autotune.builder import Builder, BuildFailure
    from inductor_rocm.autotune.fit import misfit
    from inductor_rocm.autotune.gemm.candidate import gemm_candidate
    from inductor_rocm.compat import settings

    chip, marks = target.chip, settings.marks_small_tensors()
    problem = dense_problem(sizes, args.dtype, args.layout, False, chip.fp8_family)
    problem = replace(problem, b=replace(problem.b, dtype=args.weights or problem.b.dtype))
    specs = [gemm_candidate(problem, config, chip, pointer_ranges=marks).spec for config in configs]
    with Builder(min(os.cpu_count() or 1, _MAX_BUILD_PROCESSES)) as builder:
        results = [build.result() for build in [builder.submit(spec) for spec in specs]]
    figures: list[dict[str, Any]] = []
    for config, built in zip(configs, results, strict=True):
        if isinstance(built, BuildFailure):
            figures.append({"rejected": built.detail})
            continue
        waves = chip.waves_per_simd(
            vgprs=built.vgprs or 0, lds_bytes=built.lds_bytes, num_warps=config.num_warps
        )
        figures.append(asdict(built) | {"waves_per_simd": waves, "rejected": misfit(built, chip)})
    return figures


def _as_text(report: dict[str, Any], sizes: list[int]) -> str:
    header = ["#", "config", "model us"]
    columns = {"vgprs": "VGPRs", "spills": "spills", "lds_bytes": "LDS", "waves_per_simd": "waves"}
    if "built" in report["configs"][0]:
        header += columns.values()
    rows = []
    for place, row in enumerate(report["configs"], 1):
        cells, why = [place, GemmConfig(**row["config"]), row["estimate"]["us"]], row["why"]
        if built := row.get("built"):
            cells += [built.get(name) for name in columns]
            why = f"would be replaced: {built['rejected']}" if built["rejected"] else why
        rows.append([*cells, why])
    weights = f", {report['weights']} weights" if report["weights"] else ""
    return "\n".join(
        [
            "{} in {dtype}{}, layout {layout}, on {arch} ({product}) with Triton {triton}".format(
                "x".join(map(str, sizes)), weights, **report
            ),
            "num_stages is at most {max_stages}: {max_stages_reason}.\n".format(**report),
            format_table([*header, "why"], rows),
            f"\n{len(rows)} of {report['count']} configs. The times are estimates. A config also "
            "ranks lower for being like a better one.",
        ]
    )


def _print_targets(*, as_json: bool) -> None:
    products = [
        {
            "arch": target.arch,
            "family": target.chip.family,
            "product": target.product,
            "cus": target.cus,
            "wave_size": target.chip.wave_size,
            "lds_bytes": target.chip.lds_per_workgroup,
            "matrix_dtypes": target.chip.matrix_dtypes,
        }
        for target in PRODUCTS
    ]
    if as_json:
        print(json.dumps(products, indent=2))
        return
    rows = [
        [*fields, format_bytes(lds_bytes), " ".join(dtypes) or None]  # type: ignore[arg-type]
        for *fields, lds_bytes, dtypes in (product.values() for product in products)
    ]
    print(format_table(["arch", "family", "product", "CUs", "wave", "LDS", "matrix dtypes"], rows))
    print("\nAn arch's first product stands for the arch.")
