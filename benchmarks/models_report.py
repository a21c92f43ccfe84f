"""What `models.py` measured, as a table and as a plot."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inductor_rocm.support.tables import format_bytes, format_table

Results = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by model, then by compiler

FULL = "ours-full"  # with `tune="full"`, to show what the quick search gives away
_STOCK = ("stock", "max-autotune")


def _over_stock(runs: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Each compiler's speed over that of the better stock mode, if one ran."""
    seconds = {name: run["seconds"] for name, run in runs.items() if "seconds" in run}
    stock = [seconds[name] for name in _STOCK if name in seconds]
    return {name: min(stock) / time for name, time in seconds.items() if stock}


def speed_ups(results: Results) -> dict[str, float]:
    """Ours over the better stock mode, for each model that both ran."""
    speeds = {model: _over_stock(runs) for model, runs in results.items()}
    return {model: each["ours"] for model, each in speeds.items() if "ours" in each}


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
            if name == FULL and (quick := runs.get("ours", {}).get("seconds")):
                gain = f"{quick / run['seconds']:.3f}x ours"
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
    """A row for each model, with each compiler's speed over that of the faster stock mode."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    speeds: dict[str, dict[int, float]] = {}
    for row, runs in enumerate(results.values()):
        for name, speed in _over_stock(runs).items():
            speeds.setdefault(name, {})[row] = speed
    figure = Figure(figsize=(9, 1.6 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for (name, by_row), marker in zip(speeds.items(), "sD^ov", strict=False):
        axes.plot([*by_row.values()], [*by_row], marker, label=name, markersize=5)
    for row, speed in speeds.get("ours", {}).items():
        axes.annotate(f"{speed:.2f}", (speed, row), (7, -3), textcoords="offset points", size=8)
    axes.margins(x=0.08)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set(xscale="log", xlabel="speed over the faster stock mode", ylim=(len(results), -1))
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.set_yticks(range(len(results)), results)
    axes.grid(axis="y", linewidth=0.3)
    axes.set_title(title, size=9)
    if speeds:
        figure.legend(loc="outside lower center", ncols=len(speeds), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
