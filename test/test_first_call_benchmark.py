"""How the benchmark of first calls measures and reports."""

import importlib

import pytest
import torch
from harness import ROOT, python


@pytest.fixture
def benchmark(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in ("TORCHINDUCTOR", "TRITON", "INDUCTOR_ROCM"):  # so that they are restored
        monkeypatch.setenv(f"{name}_CACHE_DIR", "")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return importlib.import_module("first_call")


def test_the_mean_leaves_out_dlrm(benchmark):
    def times(cold):
        return {
            ("cold", "ours"): cold,
            ("cold", "stock"): 2,
            ("warm", "ours"): 1,
            ("warm", "stock"): 1,
        }

    lines = benchmark.report({"bert": times(2), "vit": times(8), "dlrm": times(50)}).splitlines()
    assert "50.0 / 2.0 = 25.00" in lines[-2]
    assert lines[-1].split()[-2:] == ["2.00", "1.00"]


def test_the_compile_is_what_is_timed(benchmark, monkeypatch, tmp_path):
    clock = [0.0]

    def slow(module, inputs):
        clock[0] += 7
        return module

    suite = importlib.import_module("models_suite")
    tiny = suite.Workload(torch.nn.Linear(2, 2), lambda model: [model(torch.ones(2))])
    monkeypatch.setitem(suite.SUITE, "tiny", lambda _: tiny)
    monkeypatch.setattr(benchmark, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    assert benchmark.first_call("tiny", None, slow, tmp_path, "cpu") == 7


@pytest.mark.sweep
@pytest.mark.parametrize("script", ["first_call", "tuning_time"])
def test_torchao_cannot_start_the_gpu_before_a_fork(script):
    pytest.importorskip("transformers")
    pytest.importorskip("torchao")
    code = f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
import {script}
{script}.import_before_forking()
compiled = torch.compile(torch.mm, backend="inductor_rocm", options={{"arch": "gfx1100"}})
print(compiled(torch.ones(32, 32), torch.ones(32, 32)).max().item(), "torchao.utils" in sys.modules)
"""
    assert python("-c", code).stdout.split() == ["32.0", "False"]
