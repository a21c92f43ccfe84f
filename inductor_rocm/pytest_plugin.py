"""The pytest plugin, which docs/guide/pytest-plugin.md describes.

pytest imports it into every run where this package is installed. So it imports nothing more until
an option or a marker asks for it.
"""

from __future__ import annotations

import pytest

_MARKERS = (
    "rocm_requires(*capabilities, memory=None): skip the test without each of 'gpu', 'fp8', "
    "'matrix_cores' and 'hipblaslt' that it names, or without that much free memory, as in '4GiB'",
    "rocm_exempt: --rocm-arch leaves this test's compiles as they are written",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("inductor_rocm").addoption(
        "--rocm-arch",
        metavar="ARCH",
        help="compile with inductor_rocm in place of stock Inductor: CPU tensors for an emulated "
        "chip, such as gfx1101 or 'RX 7800 XT', or with 'native' the tensors on this machine's GPU",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("rocm_arch") is not None:
        from inductor_rocm.testing.pytest_run import DivertedRun

        config.pluginmanager.register(DivertedRun(config))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Memory is judged here rather than at collection, since earlier tests may still hold some."""
    if item.get_closest_marker("rocm_requires"):
        from inductor_rocm.testing.pytest_run import skip_unless_met

        skip_unless_met(item)
