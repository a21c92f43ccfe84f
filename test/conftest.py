import functools
import logging
import os
import traceback
import warnings

import pytest

from inductor_rocm.errors import HipFallbackWarning, unwrapped
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.runtime.triton_support import naming_dropped_chips
from inductor_rocm.testing.pytest_run import chosen_chip


def pytest_addoption(parser):
    parser.addoption(
        "--hiprtc",
        metavar="FOLDER",
        type=os.path.abspath,
        help="an installation of ROCm, whose hipRTC builds for the rocm_runtime tests",
    )
    parser.addoption(
        "--look-ahead",
        action="store_true",
        help="guess each graph's problems as a tuner with a clock does, though nothing is timed",
    )


def pytest_configure(config):
    # Two test processes with a pool of compilers each would only fight over the cores.
    if hasattr(config, "workerinput"):
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    if chip := chosen_chip(config):
        import harness

        if harness.ON_GPU:
            raise pytest.UsageError(
                "these tests run on the GPU if there is one. To emulate another chip, hide it "
                "with CUDA_VISIBLE_DEVICES=''."
            )
        harness.chosen_arch = chip.arch


def pytest_itemcollected(item):
    """Our tests name their backend, and many compare it with stock Inductor."""
    item.add_marker("rocm_exempt")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skip a case whose build fails because this Triton cannot build anything for its chip."""
    arch = getattr(getattr(item, "callspec", None), "params", {}).get("arch")
    if not isinstance(arch, str) or arch not in CHIPS:
        return (yield)
    try:
        with naming_dropped_chips([find_target(arch)]):
            return (yield)
    except Exception as error:
        if f"cannot build for {arch}" in str(unwrapped(error)):
            pytest.skip(f"this Triton cannot build for {arch}")
        raise


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path_factory):
    """Keep the developer's options and tuning cache out of the tests, and the reverse."""
    for name in list(os.environ):
        if name.startswith("INDUCTOR_ROCM_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))


@pytest.fixture(autouse=True)
def failed_guesses(monkeypatch, pytestconfig):
    """A compile only logs that it could not foresee a graph's problems. A test fails by it."""
    failed = []

    def info(log, message, *args, stock=logging.Logger.info, **kwargs):
        if "could not be foreseen" in message:
            failed.append(traceback.format_exc())
        stock(log, message, *args, **kwargs)

    for name in ("inductor_rocm.ops.foresight", "inductor_rocm.tuning.tuner"):
        log = logging.getLogger(name)
        monkeypatch.setattr(log, "info", functools.partial(info, log))
    if pytestconfig.getoption("look_ahead"):
        import looking_ahead

        looking_ahead.in_every_compile(monkeypatch)
    yield failed
    assert not failed, failed[0]


@pytest.fixture
def launches():
    """Start from a fresh Dynamo, and list the kernels that the test launches."""
    import torch
    from harness import recording_launches

    torch.compiler.reset()
    torch.manual_seed(0)
    with recording_launches() as recorded:
        yield recorded


@pytest.fixture
def launched():
    """List the kernels of both languages that the test launches."""
    from hip_helpers import recording

    with recording() as recorded:
        yield recorded


@pytest.fixture
def rig(monkeypatch, launches):
    from rig import Rig

    return Rig(monkeypatch)


@pytest.fixture
def strict_hip(_own_settings, monkeypatch):
    """Every emulated kernel is checked for missing barriers, and every build must succeed."""
    import torch

    monkeypatch.setenv("INDUCTOR_ROCM_CHECK_BARRIERS", "1")
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", HipFallbackWarning)
        yield


@pytest.fixture
def strict_alignment(monkeypatch):
    """A misaligned vector stops an emulated kernel, as it does one on an NVIDIA GPU."""
    from harness import ON_GPU

    from inductor_rocm import templates

    is_misaligned = "uint64_t(address) % (N * sizeof(T) < 16 ? N * sizeof(T) : 16)"
    trap, text = f"{is_misaligned} ? __builtin_trap() : void(), address", templates.text
    assert text("hip/core.h").count(">*>(address)") == 3
    if not ON_GPU:
        monkeypatch.setattr(
            templates, "text", lambda name: text(name).replace(">*>(address)", f">*>({trap})")
        )
