"""`rocm_requires`, on emulated chips and on simulated GPUs."""

import re

import pytest
import torch
from harness import needs_gpu

from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import GIB, find_target
from inductor_rocm.runtime import memory
from inductor_rocm.testing import requirements
from inductor_rocm.testing.requirements import Machine
from inductor_rocm.tuning.vendor.health import Health

GPU = torch.device("cuda", 0)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(memory, "host_available_bytes", lambda: 20 * GIB)


def marked(markers):
    """A file with a test for each. The nth marker is on line 2 * n."""
    tests = (
        f"@pytest.mark.rocm_requires({x})\ndef test_{n}(): pass" for n, x in enumerate(markers, 1)
    )
    return "\n".join(["import pytest", *tests])


REASONS = {
    "gfx1201": {"'fp8', 'matrix_cores', memory='12GiB'": None},
    "gfx1030": {
        "'matrix_cores'": "needs matrix cores, and gfx1030 has none",
        "'hipblaslt'": "needs hipBLASLt, and it has no kernels for gfx1030, which lacks a "
        "matrix unit",
    },
    None: {
        "'fp8'": "needs fp8 instructions, and there is neither a GPU nor a --rocm-arch",
        "'gpu'": "needs a GPU, and PyTorch sees none",
        "memory=2**30": None,
    },
    "MI300X": {
        "'gpu'": "needs a GPU, and gfx942 is only emulated",
        "'hipblaslt'": "needs hipBLASLt, and the emulator has no vendor libraries",
        "memory='21GiB'": "needs 21.0 GiB of memory, and the host has 20.0 GiB available",
    },
    "RX 7600": {
        "'matrix_cores', 'FP8'": "needs fp8 instructions, and gfx1102 has none",
        "memory='12GiB'": "needs 12.0 GiB of memory, and the RX 7600 has 8.0 GiB",
        "memory='8GiB'": None,
    },
    "Radeon 780M": {"memory='12GiB'": None},
}


@pytest.mark.parametrize("arch", REASONS)
@pytest.mark.usefixtures("no_gpu")
def test_a_skip_gives_its_reason_at_the_tests_own_line(arch, suite):
    suite.write(marked(REASONS[arch]))
    reasons = [*REASONS[arch].values()]
    run = suite.run(*(["--rocm-arch", arch] if arch else []))
    skips = dict(re.findall(r"SKIPPED \[1\] \S*test_theirs.py:(\d+): (.*)", run.text))
    assert skips == {str(2 * n): reason for n, reason in enumerate(reasons, 1) if reason}
    if None in reasons:
        run.passed(reasons.count(None))


@pytest.mark.usefixtures("no_gpu")
def test_a_test_with_its_own_arch_is_judged_by_that_chip(suite):
    suite.write(f"""
        import pytest

        pytestmark = pytest.mark.rocm_requires("matrix_cores")

        @pytest.mark.rocm_requires("fp8")
        @pytest.mark.parametrize("arch", {list(CHIPS)})
        def test_marked(arch):
            assert arch in ("gfx942", "gfx950", "gfx1200", "gfx1201")
    """)
    suite.run("--rocm-arch", "gfx1101").passed(4)


@pytest.mark.usefixtures("no_gpu")
def test_an_arch_that_is_no_chip_is_passed_over_unless_it_was_meant_as_one(suite):
    suite.write("""
        import pytest

        @pytest.mark.rocm_requires("fp8")
        @pytest.mark.parametrize("arch", ["resnet50", int, None, "gfx94"])
        def test_marked(arch): pass
    """)
    run = suite.run("--rocm-arch", "gfx942")
    assert re.search("3 passed.* 1 error", run.text), run.text
    assert "unknown arch 'gfx94'" in run.text


@pytest.mark.usefixtures("no_gpu")
def test_memory_is_judged_as_each_test_starts(suite):
    suite.write("""
        import pytest, unittest
        from inductor_rocm.runtime import memory

        @pytest.mark.rocm_requires(memory="2GiB")
        class Tests(unittest.TestCase):
            def test_first(self):
                memory.host_available_bytes = lambda: 2**30

            def test_second(self):
                raise AssertionError
    """)
    assert "the host has 1.0 GiB available" in suite.run().passed(1).text


def test_a_bad_marker_is_an_error_and_never_a_skip(suite):
    mistakes = {
        "'matrix'": "did you mean 'matrix_cores'?",
        "'gpu', 'gfx942'": "It takes no chip's name",
        "'4GiB'": "a size as memory='4GiB'",
        "'gpu', memory='4 gigs'": "invalid rocm_requires(memory='4 gigs'): unknown unit",
        "memory=-1": "give a number of bytes",
        "fp8=True": "takes capabilities and `memory`",
        "": "takes capabilities and `memory`",
    }
    suite.write(marked(mistakes))
    run = suite.run("--tb=short")
    assert f"{len(mistakes)} errors" in run.text
    reports = run.text.split("ERROR at setup of test_")[1:]
    for report, words in zip(reports, mistakes.values(), strict=True):
        assert words in report


@pytest.mark.parametrize(
    ("rocm", "probed", "reason"),
    [
        ("7.2.0", Health({"hipblaslt": ""}), None),
        ("7.2.0", Health({"hipblaslt": "it hung"}), "it does not work on this GPU: it hung"),
        ("7.2.0", Health({}, "it ran out of memory"), "not be probed, as it ran out of memory"),
        ("6.2.4", None, "it needs ROCm 6.3 on gfx1100, and this is 6.2"),
    ],
)
def test_on_a_gpu_hipblaslt_is_probed(rocm, probed, reason, monkeypatch):
    monkeypatch.setattr("torch.version.hip", rocm)
    monkeypatch.setattr(requirements.Inquiry, "health", lambda *args: probed)
    why = Machine(find_target("gfx1100"), GPU).why_not(["gpu", "hipblaslt"])
    assert why.endswith(reason) if reason else why is None


def test_on_a_gpu_what_counts_is_the_free_memory(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda *_: 3 * GIB)
    machine = Machine(find_target("MI300X"), GPU)
    assert machine.why_not([], "3GiB") is None
    assert machine.why_not([], "4GiB").endswith("the GPU has 3.0 GiB available")


def test_a_chip_that_is_named_and_present_is_not_emulated(monkeypatch):
    present, other = find_target("RX 7700 XT"), find_target("gfx942")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(requirements, "device_target", lambda _: present)
    assert Machine.find(None) == Machine.find(find_target("gfx1101")) == Machine(present, GPU)
    assert Machine.find(other) == Machine(other, None)


@needs_gpu
def test_this_gpu_is_really_asked():
    machine = Machine.find(None)
    assert machine.why_not(["gpu"], "1MiB") is None
    assert "the GPU has" in machine.why_not([], machine.target.memory_bytes + 1)
    why = machine.why_not(["hipblaslt"])
    assert why is None or (torch.version.hip and "could not be probed" not in why)
