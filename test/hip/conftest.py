import warnings

import pytest


@pytest.fixture(autouse=True)
def _strict(_own_settings, monkeypatch):
    """Every emulated kernel is checked for missing barriers, and every build must succeed."""
    import torch

    from inductor_rocm.errors import HipFallbackWarning

    monkeypatch.setenv("INDUCTOR_ROCM_CHECK_BARRIERS", "1")
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", HipFallbackWarning)
        yield


@pytest.fixture
def launched():
    from hip_helpers import recording

    with recording() as recorded:
        yield recorded
