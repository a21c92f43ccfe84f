"""The backend and every command, with nothing that only Linux has. `.ci/windows` runs this.

Most of it is tested in more depth elsewhere, so on Linux it belongs to the sweep.
"""

import json
import sys

import pytest
import torch
from harness import assert_matches_eager, on, ours, python, randn

from inductor_rocm.cache.entry import Status
from inductor_rocm.ops.gemm.shapes import dense_problem

pytestmark = [] if sys.platform == "win32" else pytest.mark.sweep

MODEL = """
import torch
def layer():  # для 李
    return torch.nn.Linear(64, 64).half(), (torch.randn(32, 64).half(),)
"""


def command(*words, status=0, **variables):
    """Its output goes to a pipe in a code page that lacks most letters."""
    variables |= {"PYTHONIOENCODING": "cp437"}
    done = python("-m", "inductor_rocm", *words, env=variables, check=False, encoding="cp437")
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Ада 李 (x86)").mkdir()
    return folder


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["triton", "hip"])
def test_a_gemm_with_an_epilogue_and_a_lookup(kernels, arch, launched):
    def model(table, ids, weight):
        return torch.relu(table[ids] @ weight)

    args = randn(9, 64), torch.randint(9, (40,), device=randn(1).device), randn(64, 48)
    assert_matches_eager(ours(model, arch, kernels=kernels), model, *args)
    assert (len(launched.hip), len(launched.triton)) == ((2, 0) if kernels == "hip" else (0, 2))


def test_the_tuner_builds_both_languages_and_survives_a_crash(rig):
    rig.offers_hip, rig.faults[0] = True, "aborts"
    problem = dense_problem((40, 48, 64), "fp16", "rr", bias=False)
    entry = rig.tune(problem, blas="none")
    outcomes = sorted(trial.outcome.name for trial in entry.trials)
    assert (entry.status, outcomes) == (Status.COMPLETE, ["BEST", "CRASHED", *["TIMED"] * 3])
    assert rig.tune(problem, blas="none").created == entry.created


def test_demo():
    assert "matches eager" in command("demo")


def test_doctor(folder):
    found = json.loads(command("doctor", "--json", INDUCTOR_ROCM_CACHE_DIR=folder))
    assert (found["ok"], found["has_clang"]) == (True, True)
    assert found["host"]["cache"]["directory"] == str(folder)
    assert r"\u674e (x86)" in command("doctor", INDUCTOR_ROCM_CACHE_DIR=folder)


def test_configs():
    assert "gfx1035" in command("configs", "--archs")


def test_explain_and_tune(folder):
    (model := folder / "модель.py").write_text(MODEL, encoding="utf-8")
    report = json.loads(command("explain", f"{model}:layer", "--arch", "gfx1201", "--json"))
    assert [kernel["template"] for kernel in report["kernels"]] == ["gemm"]
    assert "GPU" in command("tune", f"{model}:layer", status=1, CUDA_VISIBLE_DEVICES="")


def test_selftest(folder):
    file = folder / "report.json"
    command("selftest", "gemm/fp16", "hip-gemm/fp16", "--arch", "gfx1101", "--report", file)
    report = json.loads(file.read_bytes())
    assert [check["status"] for check in report["checks"]] == ["passed"] * 2
    assert not any(letter in str(report) for letter in "д李\\")
