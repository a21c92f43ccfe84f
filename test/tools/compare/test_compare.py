"""`inductor-rocm compare`: on a simulated card with a mock worker, and really on the emulator."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from harness import needs_gpu
from simulated import GIB, Machine

from inductor_rocm.cli import compare, main
from inductor_rocm.errors import NoGpu
from inductor_rocm.tools.compare import built_in, measure, plan, runner
from inductor_rocm.tools.compare.workload import ModelStep

REPORT = "inductor-rocm-compare.json"
CPU = torch.device("cpu")


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Run the command, and return its status, its output and its report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "gather", lambda routes: Machine(tmp_path, "gfx1101").facts())

    def run(*arguments, **fates):
        worker = Path(__file__).with_name("mock_comparer.py")
        monkeypatch.setattr(runner, "COMMAND", [sys.executable, worker, json.dumps(fates)])
        status = main(["compare", *arguments])
        file = tmp_path / REPORT
        return status, capsys.readouterr(), file.exists() and json.loads(file.read_bytes())

    return run


def test_the_table_the_bar_and_the_report(simulate):
    status, output, report = simulate("Decode", ours={"seconds": 1e-3})
    assert status == 0
    assert "decode  ours      1.0e-03  1.0             1.000      2.00x       1.0 GiB" in output.out
    assert "decode, stock" in output.err
    assert (report["ok"], report["arch"], report["emulated"]) == (True, "gfx1101", False)
    assert report["settings"]["size"]["width"] == 4096
    assert report["machine"]["gpus"][0]["name"] == "AMD Radeon RX 7800 XT"
    (model,) = report["models"]
    assert (list(model["runs"]), model["reference"]) == (["eager", "stock", "ours"], "fp32")


def test_a_library_that_aborts_costs_only_its_own_figures(simulate):
    broken = {"cuda:0": "aborts", "eager": "aborts", "stock": "aborts"}
    status, output, report = simulate("decode", "--json", **broken)
    assert (status, json.loads(output.out)) == (0, report)
    (model,) = report["models"]
    assert "rocBLAS error" in model["runs"]["eager"]["failure"]
    assert (model["reference"], model["runs"]["ours"]["seconds"]) == ("fp32", 2e-3)


@pytest.mark.parametrize(
    ("fates", "status", "words"),
    [
        ({"ours": {"error": 3e-3}}, 1, "our output is WRONG. The limit is 2.0e-03."),
        ({"ours": "hangs"}, 1, "ours: it hung"),
        ({"cuda:0": {"failure": "x"}, "cpu": {"failure": "x"}}, 0, "against eager's output"),
        ({"ours": {"error": 1, "loaded": {"fingerprint": [2]}}}, 0, "other weights or inputs"),
        ({"ours": {"error": 1, "loaded": {"has_dropout": True}}}, 0, "It has dropout"),
        ({"unloadable": {"failure": "KeyError: 1"}}, 1, "could not be made: KeyError: 1"),
    ],
)
def test_the_verdict(fates, status, words, simulate):
    found, output, _ = simulate("decode", "--timeout=3", "--against=eager", **fates)
    assert found == status
    assert words in output.out


def test_the_report_names_no_folder_and_has_no_traceback(simulate, tmp_path):
    failure = {"failure": f"OSError: {tmp_path}/weights", "traceback": "secret_code()"}
    _, output, report = simulate(f"{tmp_path}/model.py:build", "--against=eager", ours=failure)
    assert report["models"][0]["model"] == "model.py:build"
    assert "secret_code" in output.err
    assert "secret_code" not in json.dumps(report)
    assert str(tmp_path) not in json.dumps(report)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["prefil"], "did you mean 'prefill'?"),
        (["--against", "eager,stok"], "did you mean 'stock'?"),
        (["-o", "tune=ful"], "did you mean 'full'?"),
        (["--gpu", "3"], "there is no GPU 3"),
        (["model.py:build"], "cannot read model.py"),
    ],
)
def test_misuse(arguments, words, simulate):
    status, output, _ = simulate(*arguments, unloadable={"misuse": "cannot read model.py"})
    assert (status, output.out) == (2, "")
    assert words in output.err


def test_another_file_is_not_replaced(simulate, tmp_path):
    (tmp_path / REPORT).write_text('{"format": "inductor-rocm-selftest"}')
    status, output, report = simulate("decode")
    assert (status, report) == (1, {"format": "inductor-rocm-selftest"})
    assert "not a compare's report" in output.err


def test_without_a_gpu_it_says_what_can_be_done(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "gather", lambda routes: Machine(tmp_path / "none").facts())
    status, output, _ = simulate()
    assert status == 1
    assert "`--arch gfx1100` compares only their errors" in output.err


def test_our_models_leave_room_on_the_card():
    """The reference of a training step holds the model, and its weights and gradients in fp32."""
    for free in (GIB, 3 * GIB, 10 * GIB):
        with torch.device("meta"):
            weights = sum(x.nbytes for x in built_in._Decoder(plan.size_for(free)).parameters())
        assert 5 * weights < 0.6 * free
    with pytest.raises(NoGpu, match=r"512\.0 MiB free"):
        plan.size_for(GIB // 2)


@pytest.mark.parametrize("name", plan.BUILT_IN)
def test_each_of_our_models_is_close_to_its_fp32_copy(name):
    torch.manual_seed(0)
    work = built_in.build(name, plan.EMULATED, CPU)
    wide = work.in_fp32(CPU)
    results, reference = (measure.call(each, each.model).results for each in (work, wide))
    assert {each.dtype for each in reference} == {torch.float32}
    assert 0 < measure.error(results, reference) < 4 * torch.finfo(torch.half).eps


def test_a_step_starts_from_the_same_state_each_time():
    class Cache:
        def __init__(self):
            self.length = torch.zeros(())

    def model(x, cache):
        return {"logits": x.mul_(2) + cache.length.add_(1) + torch.rand(()), "ids": x.argmax()}

    work = ModelStep(model, [torch.ones(4)], {"cache": Cache()}, backward=False)
    (first,), (second,) = (measure.call(work, model).results for _ in range(2))
    assert torch.equal(first, second)


def test_the_error_passes_over_equal_infinities_only():
    exact = [torch.tensor([3.0, -math.inf]), torch.tensor([4.0])]
    assert measure.error([exact[0], torch.tensor([5.0])], exact) == pytest.approx(0.2)
    assert not math.isfinite(measure.error([torch.tensor([3.0, 0.0]), exact[1]], exact))


MODEL = """
import torch

def build():
    print("loading")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU()).half()
    return model.to(device), torch.randn(20, 32).half().to(device)
"""


@pytest.mark.sweep
def test_a_users_training_step(tmp_path, monkeypatch, capsys):
    """Under the switch too, stock's run must be stock's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INDUCTOR_ROCM_ENABLE", "not even valid")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "model.py").write_text(MODEL)
    assert main(["compare", "model.py:build", "--arch", "gfx1101", "--backward", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["reference"] == "fp32"
    for run in model["runs"].values():
        assert 0 < run["error"] < torch.finfo(torch.half).eps
        assert run["seconds"] is None


@needs_gpu
def test_on_the_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    assert main(["compare", "model.py:build", "--capture", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    for run in model["runs"].values():
        assert 0 < run["seconds"] < run["first_call_seconds"]
        assert run["peak_bytes"] > 0
