"""A pytest plugin that lets PyTorch's file run on this torch, and keeps a journal of its tests."""

import faulthandler
import json
from pathlib import Path

import pytest

from upstream import journal, leniency


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, required=True)
    parser.addoption("--only", type=json.loads, help="the names of the tests to run")
    parser.addoption("--seconds", type=float, required=True, help="that one test may take")
    parser.addoption("--lenient", action="store_true", help="pass over the known differences")


def pytest_configure():
    """The file imports two names that torch has since dropped."""
    from torch._inductor import compile_fx
    from torch.testing._internal import triton_utils

    vars(compile_fx).setdefault("complex_memory_overlap", None)
    vars(triton_utils).setdefault("requires_cuda", triton_utils.requires_cuda_and_triton)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    done, only = journal.read(config.option.journal), config.option.only
    items[:] = [
        item
        for item in items
        if item.cls.__name__ == "CpuTests"
        and _name(item) not in done
        and (only is None or _name(item) in only)
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The first entry stands if the process ends, as it is made to when a test hangs."""
    options = item.config.option
    journal.note(options.journal, _name(item), "failed", "it crashed, or ran out of time")
    faulthandler.dump_traceback_later(options.seconds, exit=True, file=2)
    try:
        with leniency.towards(_name(item) if options.lenient else None, item.module):
            return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" or not report.passed:
        lines = call.excinfo.exconly().strip().splitlines() if call.excinfo else []
        detail = " ".join(filter(None, lines[:5]))[:400] or leniency.finding()
        journal.note(item.config.option.journal, _name(item), report.outcome, detail)
    return report


def _name(item):
    return item.name.removesuffix("_cpu")
