import pytest

from inductor_rocm.tuning.vendor import call


@pytest.fixture
def rocblas_preferred():
    before = call.preferred()
    call.prefer("rocblas")
    yield
    left = call.preferred()
    call.prefer(before)
    assert left == "rocblas"


@pytest.fixture
def calls(monkeypatch):
    """List the library that PyTorch preferred during each call of ours. Stock's are not listed."""
    seen, product = [], call._matmul
    monkeypatch.setattr(call, "_matmul", lambda *a: seen.append(call.preferred()) or product(*a))
    return seen
