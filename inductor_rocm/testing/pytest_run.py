"""What the pytest plugin does once it has been asked."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import pytest

from inductor_rocm.compat import private_api
from inductor_rocm.errors import InductorRocmError, InvalidValue, UnknownArch
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.testing.tally import Tally

if TYPE_CHECKING:
    from inductor_rocm.testing.diversion import Diversion

_NATIVE = "native"
_FROM_WORKER = "inductor_rocm"


def chosen_chip(config: pytest.Config) -> Target | None:
    """The chip that `--rocm-arch` names, if it names one."""
    arch = config.getoption("rocm_arch")
    if arch is None or arch.strip().lower() == _NATIVE:
        return None
    try:
        return find_target(arch)
    except UnknownArch as error:
        raise pytest.UsageError(
            f"--rocm-arch: {error} '{_NATIVE}' stands for this machine's GPU."
        ) from None


def skip_unless_met(item: pytest.Item) -> None:
    """Mark the test rather than raise, so that the skip is reported at the test's own line."""
    require_torch()
    from inductor_rocm.testing.requirements import Machine

    machine = Machine.find(_own_chip(item) or chosen_chip(item.config))
    for marker in item.iter_markers("rocm_requires"):
        if set(marker.kwargs) - {"memory"} or not (marker.args or marker.kwargs):
            raise InvalidValue(
                "rocm_requires takes capabilities and `memory`, as in "
                f"rocm_requires('fp8', memory='4GiB'), not {marker.kwargs or 'nothing'}."
            )
        if reason := machine.why_not(marker.args, marker.kwargs.get("memory")):
            item.add_marker(pytest.mark.skip(reason=reason))
            return


def _own_chip(item: pytest.Item) -> Target | None:
    arch = getattr(getattr(item, "callspec", None), "params", {}).get("arch")
    try:
        return find_target(arch) if isinstance(arch, str) else None
    except UnknownArch:
        if str(arch).lower().startswith("gfx"):
            raise
        return None  # it is a model's architecture


class DivertedRun:
    """The hooks of a run with `--rocm-arch`."""

    _diversion: Diversion

    def __init__(self, config: pytest.Config) -> None:
        self._chip = chosen_chip(config)
        self._tally = Tally()
        self._launches_before = 0

    # Not at configuration, since a conftest may yet set what torch reads as it is imported.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        stack = contextlib.ExitStack()
        session.config.add_cleanup(stack.close)
        try:
            with private_api.named():
                require_torch()
                from inductor_rocm.testing.diversion import Diversion

                self._diversion = Diversion(self._chip, self._tally)
                stack.enter_context(self._diversion.in_force())
        except InductorRocmError as error:
            raise pytest.UsageError(f"--rocm-arch: {error}") from None

    def pytest_report_header(self) -> str:
        return f"inductor_rocm: compiling for {self._diversion.destination}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._launches_before = self._tally.launches.total()
        self._diversion.switch(is_on=item.get_closest_marker("rocm_exempt") is None)

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.when == "teardown":
            self._tally.counts["tests"] += 1
            has_launched = self._tally.launches.total() > self._launches_before
            self._tally.counts["tests that launched"] += has_launched

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_FROM_WORKER] = self._tally.as_dicts()

    @pytest.hookimpl(optionalhook=True)  # it is pytest-xdist's
    def pytest_testnodedown(self, node: Any) -> None:
        if (counts := getattr(node, "workeroutput", {}).get(_FROM_WORKER)) is None:
            self._tally.counts["lost workers"] += 1
        else:
            self._tally.add(counts)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._tally.counts:
            terminalreporter.section("inductor_rocm")
            for line in self._tally.lines():
                terminalreporter.line(line, yellow=not self._tally.launches)
