"""`inductor-rocm configs`: the ranked configs for a chip and a shape, and why."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict
from typing import Any

from inductor_rocm.cli.arguments import dtype, word
from inductor_rocm.cli.listings import Entry, Listing, attention_listing, gemm_listing
from inductor_rocm.errors import InvalidValue
from inductor_rocm.heuristics.attention.problem import KERNELS, MASKS
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS, WEIGHT_BITS
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import PRODUCTS, Target, find_target
from inductor_rocm.support.dependencies import require_torch, require_triton
from inductor_rocm.support.tables import format_bytes, format_table

_UNITS = {
    "matrix": "arithmetic",
    "lds": "LDS traffic",
    "loads": "loads from L2",
    "latency": "latency",
    "memory": "memory bandwidth",
}
_MAX_BUILD_PROCESSES = 8


def register(commands: Any) -> None:
    summary = "rank the GEMM or attention configs for an AMD chip and a shape; needs no GPU"
    parser = commands.add_parser("configs", help=summary, description=summary)
    parser.add_argument("shape", nargs="?", metavar="SHAPE", help="MxNxK or BATCHxMxNxK")
    parser.add_argument("--arch", help="a target (gfx1100) or a card ('RX 7800 XT')")
    parser.add_argument(
        "--dtype", type=dtype, choices=ITEM_BYTES, default="fp16", help="default: fp16"
    )
    parser.add_argument(
        "--weights",
        type=dtype,
        choices=WEIGHT_BITS,
        metavar="FORMAT",
        help=f"B's packed format: {', '.join(WEIGHT_BITS)}",
    )
    parser.add_argument(
        "--layout", type=word, choices=LAYOUTS, help="as for `tune`; default: rc, nn.Linear's"
    )
    parser.add_argument("--experts", type=int, metavar="COUNT", help="they share the M rows")
    parser.add_argument("--top", type=int, default=8, help="how many; 0 for all; default: 8")
    compiler = parser.add_mutually_exclusive_group()
    compiler.add_argument("--triton", metavar="VERSION", help="default: the newest that we know")
    compiler.add_argument("--build", action="store_true", help="add the installed Triton's figures")
    parser.add_argument("--archs", action="store_true", help="list the targets and their cards")
    parser.add_argument("--json", action="store_true", help="print JSON")
    attention = parser.add_argument_group("attention")
    attention.add_argument(
        "--attention",
        action="store_true",
        help="SHAPE is BATCHxHEADSxLENGTHxWIDTH, or has the queries' and the keys' lengths",
    )
    attention.add_argument("--kernel", type=word, choices=KERNELS, help="default: forward")
    attention.add_argument("--kv-heads", type=int, metavar="COUNT", help="default: HEADS")
    attention.add_argument("--causal", action="store_true", help="no query sees a later key")
    attention.add_argument(
        "--mask", type=word, choices=MASKS, help="one value for each query and key"
    )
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
    target = find_target(args.arch)
    release = triton_release(_installed_triton() if args.build else args.triton)
    triton = "{}.{}".format(*release)
    listing = (attention_listing if args.attention else gemm_listing)(target, args, triton)
    shown = listing.entries[: args.top or None]
    rows = [_describe(target, entry) for entry in shown]
    if args.build:
        built = _build(target, listing, [entry.config for entry in shown])
        rows = [row | {"built": figures} for row, figures in zip(rows, built, strict=True)]
    report = {
        "arch": target.arch,
        "product": target.product,
        **listing.problem,
        "triton": triton,
        "max_stages": listing.stages.max_stages,
        "max_stages_reason": listing.stages.reason,
        "count": len(listing.entries),
        "configs": rows,
    }
    print(json.dumps(report, indent=2) if args.json else _as_text(report, listing))
    return 0


def _describe(target: Target, entry: Entry) -> dict[str, Any]:
    estimate, needs = entry.estimate, entry.shape.footprint
    busy = {unit: getattr(estimate, unit) / (target.clock_ghz * 1e3) for unit in _UNITS}
    rounds = estimate.workgroups / (entry.shape.resident * target.processors)
    limit = _UNITS[max(busy, key=busy.__getitem__)]
    return {
        "config": asdict(entry.config),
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


def _build(target: Target, listing: Listing, configs: list[Any]) -> list[dict[str, Any]]:
    """Build as the tuner does, in other processes, since the compiler may abort."""
    from inductor_rocm.runtime.emulated import EmulatedRuntime
    from inductor_rocm.tuning.builder import Builder, BuildFailure
    from inductor_rocm.tuning.untimed import misfit

    chip, task = target.chip, listing.task(EmulatedRuntime.of(target))
    specs = [task.candidate(config).spec for config in configs]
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
        used = {"lds_bytes": built.lds_bytes, "vgprs": built.vgprs, "spills": built.spills}
        figures.append(used | {"waves_per_simd": waves, "rejected": misfit(built, chip)})
    return figures


def _as_text(report: dict[str, Any], listing: Listing) -> str:
    header = ["#", "config", "model us"]
    columns = {"vgprs": "VGPRs", "spills": "spills", "lds_bytes": "LDS", "waves_per_simd": "waves"}
    if "built" in report["configs"][0]:
        header += columns.values()
    rows = []
    for place, row in enumerate(report["configs"], 1):
        cells, why = [place, listing.entries[place - 1].config, row["estimate"]["us"]], row["why"]
        if built := row.get("built"):
            cells += [built.get(name) for name in columns]
            why = f"would be replaced: {built['rejected']}" if built["rejected"] else why
        rows.append([*cells, why])
    return "\n".join(
        [
            "{}, on {arch} ({product}) with Triton {triton}".format(listing.title, **report),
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
    print(format_table(["arch", "family", "card", "CUs", "wave", "LDS", "matrix dtypes"], rows))
    print("\nAn arch's first card stands for the arch.")
