"""Helper processes, on any system."""

import concurrent.futures
import ctypes
import functools
import os
import sys
import time

import psutil
import pytest

from inductor_rocm.cache.entry import Outcome
from inductor_rocm.runtime import build_pool
from inductor_rocm.runtime.build_pool import BuildPool
from inductor_rocm.runtime.processes import Child

PATIENCE = 60


@pytest.fixture
def start():
    """Start a child that runs this code, with `reply` defined."""
    children = []

    def start(code):
        lines = ["import ctypes, json, os, subprocess, sys, time", "print('half a line', end='')"]
        lines += ["from inductor_rocm.runtime.processes import replying"]
        lines += ["with replying() as reply:", f"    {code}"]
        children.append(Child([sys.executable, "-c", "\n".join(lines)]))
        return children[-1]

    yield start
    for child in children:
        child.stop()


def test_a_long_message_in_any_alphabet_comes_back(start):
    child = start("[(print('noise'), reply(json.loads(line))) for line in sys.stdin]")
    for message in ({"text": "Ада 李\r\n\x1a"}, {"text": "x" * 2**21}):
        child.send(message)
        assert child.receive(PATIENCE) == message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os.write(2, b'an error\\nmore'); os._exit(7)", "exit status 7: an error"),
        ("os.abort()", "Aborted|exit status 3|exception 0xC0000409"),
        ("import faulthandler; faulthandler._read_null()", "Segmentation|exception 0xC0000005"),
    ],
)
def test_how_a_child_ended_is_told(code, words, start):
    child = start(code)
    with pytest.raises(EOFError, match=words):
        child.receive(PATIENCE)
    child.send({"to": "nobody"})
    with pytest.raises(EOFError):
        child.receive(PATIENCE)
    assert not child.was_killed


def test_a_child_that_hangs_is_ended_with_what_it_started(start):
    sleeper = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
    child = start(f"reply({{'pid': {sleeper}.pid}}); time.sleep(600)")
    grandchild = psutil.Process(child.receive(PATIENCE)["pid"])
    with pytest.raises(TimeoutError):
        child.receive(0.1)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(child.receive, PATIENCE)
        child.kill()
        assert isinstance(waiting.exception(), EOFError)
    assert child.was_killed
    give_up = time.monotonic() + PATIENCE
    while is_running(grandchild):
        assert time.monotonic() < give_up
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_build_worker_is_kept_until_it_is_spoilt():
    def run(function, *arguments, seconds=PATIENCE):
        return BuildPool().run(functools.partial(function, *arguments), seconds)

    # On Windows, ctypes makes an error of a crash.
    bad_address = Outcome.FAILED if sys.platform == "win32" else Outcome.CRASHED
    build_pool.stop_idle_workers()
    workers = [run(os.getpid)]
    assert run(int, "x").outcome is Outcome.FAILED
    assert run(os.stat, "no such file").outcome is Outcome.NOT_TIMED
    assert run(os.getpid) == workers[0] != os.getpid()
    for outcome, call, seconds in (
        (Outcome.CRASHED, [os.abort], PATIENCE),
        (Outcome.HUNG, [time.sleep, 600], 0.1),
        (bad_address, [ctypes.string_at, 8], PATIENCE),
    ):
        assert run(*call, seconds=seconds).outcome is outcome
        workers.append(run(os.getpid))
    assert len(set(workers)) == 4
