import os

import filelock
import pytest
from standin import installation
from standin.machine import Machine


@pytest.fixture(scope="session")
def hiprtc(request):
    """The installation of ROCm whose hipRTC is to build, or None for the stand-in's."""
    return request.config.getoption("--hiprtc")


@pytest.fixture(scope="session")
def new_machine(hiprtc, tmp_path_factory):
    """Start a machine with these cards. Those with one `home` share their caches."""
    shared = tmp_path_factory.getbasetemp()
    root = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "standin"
    with filelock.FileLock(f"{root}.lock"):
        if not root.exists():
            installation.build(root, with_hiprtc=not hiprtc)
            (root / "assembly").mkdir()

    def new_machine(*cards, home=None, layout="classic", **variables):
        home = home or tmp_path_factory.mktemp("home")
        settings = {
            "STANDIN_LAYOUT": root / layout,
            "STANDIN_ASSEMBLY": root / "assembly",
            "ROCM_PATH": hiprtc or root / "no system ROCm",
            "CUDA_VISIBLE_DEVICES": "",
            "INDUCTOR_ROCM_CACHE_DIR": home / "tuning",
            "TORCHINDUCTOR_CACHE_DIR": home / "inductor",
            "TRITON_CACHE_DIR": root / "triton",
            "TORCHINDUCTOR_COMPILE_THREADS": 1,
        }
        return Machine(cards, settings | variables)

    return new_machine
