"""The HIP GEMMs compete with the Triton template."""

import pytest
import torch
from harness import assert_matches_eager, randn

from inductor_rocm.cache.entry import Outcome
from inductor_rocm.cache.store import Store
from inductor_rocm.errors import HipFallbackWarning
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.ops.gemm import hip_launches as hip_gemm
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.runtime.base import Runtime

PROBLEM = dense_problem((4, 48, 256), "fp16", "rc", bias=True)


def layer(x, w, bias):
    return torch.nn.functional.linear(x, w, bias).relu()


def arguments():
    return randn(4, 256), randn(48, 256), randn(48)


@pytest.fixture
def hip_launches(rig, monkeypatch):
    """The HIP kernels that graphs load."""
    rig.offers_hip, loaded, load = True, [], Runtime.load_hip.__func__
    spy = classmethod(lambda kind, **kw: loaded.append(kw["name"]) or load(kind, **kw))
    monkeypatch.setattr(Runtime, "load_hip", spy)
    return loaded


@pytest.mark.parametrize(
    ("kernels", "triton", "hip"), [("auto", 3, 3), ("triton", 3, 0), ("hip", 0, 3)]
)
def test_which_languages_are_timed(kernels, triton, hip, rig):
    rig.offers_hip = True
    entry = rig.tune(PROBLEM, kernels=kernels)
    timed = [isinstance(t.config, HipGemmConfig) for t in entry.trials if t.config and t.seconds]
    assert (timed.count(False), timed.count(True)) == (triton, hip)
    assert Store().get(entry.key) == entry


@pytest.mark.parametrize("hip_wins", [True, False])
def test_the_faster_language_runs_with_its_epilogue(hip_wins, rig, launches, hip_launches):
    rig.claimed_seconds = {"hip": 1e-5 if hip_wins else 1.0, "library": 2.0}
    rig.claimed_seconds |= dict.fromkeys(range(8), 1e-3)
    assert_matches_eager(rig.compile(layer), layer, *arguments())
    assert (bool(hip_launches), len(launches.gemms)) == (hip_wins, not hip_wins)
    assert not hip_wins or not launches


def test_a_wrong_hip_kernel_loses(rig, monkeypatch):
    rig.offers_hip, body = True, hip_gemm.body
    monkeypatch.setattr(hip_gemm, "body", lambda *args: body(*args).replace("+ added", ""))
    entry = rig.tune(PROBLEM)
    assert [t.outcome for t in entry.trials if isinstance(t.config, HipGemmConfig)] == [
        Outcome.WRONG
    ] * 3
    assert type(entry.best.config) is not HipGemmConfig


def test_forced_hip_kernels_that_all_fail_give_way_to_triton(rig, launches, monkeypatch):
    rig.offers_hip = True
    monkeypatch.setattr(hip_gemm, "body", lambda *_: "#error a planted fault")
    with pytest.warns(HipFallbackWarning, match="no HIP candidate"):
        assert_matches_eager(rig.compile(layer, kernels="hip"), layer, *arguments())
    assert len(launches.gemms) == 1
