"""What `models.py` measured, as a table and as a plot."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inductor_rocm.support.tables import format_bytes, format_table

Results = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by model, then by compiler

_STOCK = ("stock", "max-autotune")


def speed_ups(results: Results) -> dict[str, float]:
    """Ours over the better stock mode, for each model that both ran."""
    ratios = {}
    for model, runs in results.items():
        seconds = {name: run["seconds"] for name, run in runs.items() if "seconds" in run}
        if "ours" in seconds and (stock := [seconds[name] for name in _STOCK if name in seconds]):
            ratios[model] = min(stock) / seconds["ours"]
    return ratios


def table(results: Results) -> str:
    header = ("model", "compiler", "ms", "first call, s", "its peak", "later peak", "error")
    ratios, rows, failures = speed_ups(results), [], []
    for model, runs in results.items():
        for name, run in runs.items():
            if "failure" in run:
                failures.append(f"{model}, {name}: {run['failure']}")
                continue
            mark = "" if run.get("is_captured", True) else " (not captured)"
            times = f"{run['seconds'] * 1e3:.3f}{mark}", f"{run['first_call_seconds']:.1f}"
            peaks = format_bytes(run["first_call_peak_bytes"]), format_bytes(run["peak_bytes"])
            gain = f"{ratios[model]:.2f}x stock" if name == "ours" and model in ratios else ""
            share = f"{run['share_of_a_copy']:.0%}" if "share_of_a_copy" in run else ""
            rows.append([model, name, *times, *peaks, f"{run['error']:.1e}", share, gain])
    lines = [format_table((*header, "of a copy's bandwidth", ""), rows), *failures]
    if dense := [ratio for model, ratio in ratios.items() if model != "dlrm"]:
        mean = statistics.geometric_mean(dense)
        lines.append(f"Over the better stock mode, without DLRM: {mean:.2f}x by geometric mean.")
    return "\n".join(lines)


def kernel_table(kernels: list[dict[str, Any]]) -> str:
    rows = [[round(each["seconds"] * 1e6), each["count"], each["name"][:110]] for each in kernels]
    return format_table(("us", "launches", "kernel"), rows)


def plot(results: Results, title: str, path: Path) -> None:
    """Bars of each compiler's speed, over that of the first: eager, unless it was left out."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    compilers = list(next(iter(results.values())))
    figure = Figure(figsize=(2 + 1.4 * len(results), 4), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(compilers)
    for place, name in enumerate(compilers):
        bars = {
            at + (place - (len(compilers) - 1) / 2) * width: base / runs[name]["seconds"]
            for at, runs in enumerate(results.values())
            if "seconds" in runs[name] and (base := runs[compilers[0]].get("seconds"))
        }
        axes.bar_label(axes.bar([*bars], [*bars.values()], width, label=name), fmt="%.2f", size=7)
    axes.set_xticks(range(len(results)), results)
    axes.set_ylabel(f"speed over {compilers[0]}")
    axes.set_title(title, size=9)
    figure.legend(loc="outside lower center", ncols=len(compilers), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
