"""The doctor's questions, put to the real torch and to stand-ins that are broken."""

import json
import os
import sys

import pytest
import torch
from harness import DEVICE, ON_GPU, python
from simulated import Machine

from inductor_rocm.compat import triton_build
from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.runtime import triton_support
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.tools.doctor import answers, facts
from inductor_rocm.tools.doctor.diagnosis import Diagnosis
from inductor_rocm.tuning.vendor import call, probe

# A Radeon beside a Ryzen's own GPU, which the build has no kernels for.
ROCM_TORCH = """
import os
from types import SimpleNamespace as Names

print("a greeting", flush=True)
__version__, version = "2.11.0+rocm7.2", Names(hip="7.2.26015", cuda=None)
GPUS = [("gfx1100", "Radeon RX 7900 XT", 42, 0), ("gfx1036", "Radeon Graphics", 1, 1)]


def properties(index):
    arch, name, processors, integrated = GPUS[index]
    return Names(
        gcnArchName=arch, name=name, multi_processor_count=processors, is_integrated=integrated,
        total_memory=2**34, pci_domain_id=0, pci_bus_id=0xC1 + index, pci_device_id=0,
    )


def ones(count, device):
    if device.index:
        os.write(2, b"HIP error: invalid device function\\nGPU core dump failed\\n")
        os.abort()
    return Names(item=lambda: 1)


def device(kind, index):
    return Names(index=index)


backends = Names(cuda=Names(preferred_blas_library=lambda *_: "_BlasBackend.Cublas"))
cuda = Names(
    is_available=lambda: True, device_count=lambda: 2, get_arch_list=lambda: ["gfx1100"],
    get_device_properties=properties, mem_get_info=lambda index: (2**33, 2**34),
)
"""


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Examine a machine with these cards, whose Python finds these modules first."""

    def examine(*archs, **modules):
        machine = Machine(tmp_path, *archs)
        for name, text in modules.items():
            machine.write(f"site/{name}.py", text)
        machine.write("site/triton/__init__.py", "__version__ = '3.6.0'")
        machine.write("site/triton/backends.py", "backends = {'amd': None}")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setattr(facts, "read_host", lambda: machine.host)
        monkeypatch.setattr(facts, "_seam_fault", lambda inquiry: "")
        return Diagnosis(facts.gather(tmp_path, routes=False))

    return examine


@pytest.mark.parametrize(
    ("modules", "trap", "words"),
    [
        ({"sitecustomize": "import sys; sys.modules['torch'] = None"}, "torch", "not installed"),
        ({"torch": "raise OSError('no libamdhip64.so')"}, "torch", "OSError: no libamdhip64.so"),
        ({"torch": "import os; os.abort()"}, "torch", "ended its process (Aborted)"),
        ({"torch": ROCM_TORCH + "cuda.is_available = os.abort"}, "no-gpu", "Aborted"),
    ],
)
def test_the_chip_is_found_whatever_ails_torch(modules, trap, words, examine):
    diagnosis = examine("gfx1101", **modules)
    (finding,) = diagnosis.findings
    assert (finding.trap, diagnosis.ok) == (trap, False)
    assert words in finding.problem
    assert "install PyTorch for ROCm" in finding.fix
    assert "unseen by torch  gfx1101   60" in str(diagnosis)


def test_the_working_directory_does_not_stand_in_for_torch(examine, tmp_path, monkeypatch):
    """As at the root of a checkout of PyTorch."""
    (tmp_path / "torch.py").write_text("raise ImportError('not built')")
    monkeypatch.setattr(sys, "path", list(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)
    assert examine("gfx1100", torch=ROCM_TORCH).facts.torch.version == "2.11.0+rocm7.2"


def test_a_torch_that_hangs(examine, monkeypatch):
    monkeypatch.setattr(facts, "_ANSWER_TIMEOUT_SECONDS", 1)
    diagnosis = examine("gfx1101", torch="import time; time.sleep(600)")
    assert "it hung" in diagnosis.findings[0].problem


def test_one_gpu_aborts_and_the_other_is_still_described(examine):
    diagnosis = examine("gfx1100", "gfx1036", torch=ROCM_TORCH)
    radeon, ryzen = diagnosis.facts.gpus
    assert (radeon.cus, radeon.free_bytes, diagnosis.facts.node_of(radeon).cus) == (84, 2**33, 84)
    assert ryzen.kernels == {
        "torch": "it ended its process (Aborted: HIP error: invalid device function)"
    }
    fixes = {each.trap: each.fix for each in diagnosis.findings if "GPU 1" in each.problem}
    assert fixes == {
        "kernels": "To use only the others, set HIP_VISIBLE_DEVICES=0.",
        "integrated-gpu": "Set HIP_VISIBLE_DEVICES=0.",
    }


def on_card(arch):
    return GpuRuntime(torch.device("cpu"), find_target(arch))


@pytest.mark.parametrize(
    ("arch", "accepted", "absence"),
    [("gfx942", True, ""), ("gfx1100", False, "every visible GPU"), ("gfx1030", False, "matrix")],
)
def test_which_libraries_are_probed(arch, accepted, absence, monkeypatch):
    monkeypatch.setattr(answers, "_zero_on", lambda index: (torch.zeros(1), on_card(arch)))
    monkeypatch.setattr(call, "accepts", lambda library: accepted)
    monkeypatch.setattr(call, "preferred", lambda: "rocblas")
    monkeypatch.setattr(probe, "faults", lambda _, dtype, routes, *rest: dict.fromkeys(routes, ""))
    routes = {route["library"]: facts.Route(**route) for route in answers.blas(0, "bf16")}
    assert (routes["rocBLAS"].probed, routes["rocBLAS"].preferred) == (True, True)
    assert (routes["hipBLASLt"].probed, bool(routes["hipBLASLt"].fault)) == (accepted, not accepted)
    assert absence in routes["hipBLASLt"].fault


def test_a_triton_that_has_dropped_the_chip(tmp_path, monkeypatch):
    def build(spec):
        raise RuntimeError("PassManager::run failed")  # as Triton 3.9 does for RDNA2

    monkeypatch.setattr(answers, "_zero_on", lambda index: (None, on_card("gfx1030")))
    monkeypatch.setattr(triton_build.TritonSpec, "build", build)
    monkeypatch.setattr(triton_support, "compiler_knows", lambda arch, wave_size: False)
    with pytest.raises(UnknownArch) as caught:
        answers.triton_kernel(0)
    machine = Machine(tmp_path, "gfx1101")
    machine.gpus[0].kernels["triton"] = answers.summary(caught.value)
    finding = machine.finding("triton", "warning")
    assert "cannot build for gfx1030, so our HIP kernels" in finding.problem
    assert "3.8 is the last for RDNA2" in finding.fix


def test_pytorchs_attention_is_run():
    assert answers.attention(DEVICE, "bf16") in ("flash", "efficient", "cudnn")


def test_this_machine_without_importing_torch():
    code = (
        "import sys; from inductor_rocm.cli import main; main(['doctor', '--json'])\n"
        "assert not {'torch', 'triton'} & {*sys.modules}"
    )
    found = json.loads(python("-c", code).stdout)
    assert (found["torch"]["version"], found["torch"]["seam_fault"]) == (torch.__version__, "")
    assert "amd" in found["triton"]["backends"]
    assert len(found["gpus"]) == torch.cuda.device_count()
    if ON_GPU:
        gpu = found["gpus"][0]
        assert (gpu["kernels"], gpu["unanswered"]) == ({"torch": "", "triton": "", "hip": ""}, {})
        assert {route["dtype"] for route in gpu["blas"] if not route["fault"]} == {
            *gpu["attention"]
        }
