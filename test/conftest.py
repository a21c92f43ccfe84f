import os

import pytest


def pytest_configure(config):
    # Two test processes with a pool of compilers each would only fight over the cores.
    if hasattr(config, "workerinput"):
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path_factory):
    """Keep the developer's options and tuning cache out of the tests, and the reverse."""
    for name in list(os.environ):
        if name.startswith("INDUCTOR_ROCM_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))


@pytest.fixture
def launches():
    """Start from a fresh Dynamo, and list the kernels that the test launches."""
    import torch
    from harness import recording_launches

    torch.compiler.reset()
    torch.manual_seed(0)
    with recording_launches() as recorded:
        yield recorded
