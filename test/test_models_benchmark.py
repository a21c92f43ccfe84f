"""How the model benchmark judges what it measured."""

import runpy

import pytest
from harness import ROOT

report = runpy.run_path(str(ROOT / "benchmarks/models_report.py"))


def runs(**seconds):
    rest = {"first_call_seconds": 1, "first_call_peak_bytes": 2, "peak_bytes": 1, "error": 0.01}
    return {
        name.replace("_", "-"): {"seconds": time, **rest} if time else {"failure": "out of memory"}
        for name, time in seconds.items()
    }


RESULTS = {
    "bert": runs(eager=1, stock=4, max_autotune=6, ours=2),
    "vit": runs(eager=9, stock=9, max_autotune=8, ours=1),
    "vae-decoder": runs(eager=9, stock=4, max_autotune=None, ours=1),
    "llama-decode": runs(eager=9, stock=4, max_autotune=4, ours=None),
    "dlrm": runs(eager=9, stock=50, max_autotune=50, ours=1),
}


def test_the_speed_up_is_over_the_better_stock_mode_that_ran():
    assert report["speed_ups"](RESULTS) == {"bert": 2, "vit": 8, "vae-decoder": 4, "dlrm": 50}


@pytest.mark.parametrize("line", ["llama-decode, ours: out of memory", "without DLRM: 4.00x"])
def test_the_table_gives_failures_and_the_mean(line):
    assert line in report["table"](RESULTS)
