"""The cache between real processes."""

from __future__ import annotations

import contextlib
import random
import signal
import subprocess
import sys

import cache_writer
from cache_helpers import child_environment, filled, make_entry, make_key

from inductor_rocm.cache import upkeep
from inductor_rocm.cache.selection import Selection
from inductor_rocm.cache.store import Store

EACH = 40


def test_eight_writers_of_which_five_are_killed_lose_no_finished_entry(tmp_path):
    rng = random.Random(0)
    firsts = range(0, 8000, 1000)
    doomed = {first: first + rng.randrange(5, EACH) for first in firsts[:3]}
    endless = firsts[3:5]  # killed from here, wherever they have got to

    with contextlib.ExitStack() as stack:
        writers = {}
        for first in firsts:
            arguments = [first, 1000 if first in endless else EACH, doomed.get(first, -1)]
            writers[first] = writer = subprocess.Popen(
                [sys.executable, "-W", "error::UserWarning", cache_writer.__file__]
                + [str(argument) for argument in arguments],
                env=child_environment(tmp_path),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(writer)
            stack.callback(writer.kill)
        for writer in writers.values():
            assert writer.stdout.readline() == "ready\n"
        for writer in writers.values():
            writer.stdin.close()
        generations = {writer.stdout.readline().strip() for writer in writers.values()}

        finished = []
        for first in endless:
            finished += [int(writers[first].stdout.readline()) for _ in range(rng.randrange(5, 20))]
            writers[first].kill()
        for writer in writers.values():
            finished += map(int, writer.stdout)
        statuses = [writer.wait() for writer in writers.values()]
        killed = [15] * 3 + [1] * 2 if sys.platform == "win32" else [-signal.SIGKILL] * 5
        assert statuses == killed + [0] * 3

    store = Store(tmp_path)
    assert len(finished) > 3 * EACH
    assert [store.get(make_key(index)) for index in finished] == list(map(make_entry, finished))
    assert generations == {store.generation()}
    for index in doomed.values():
        with store.lock(make_key(index), timeout=0) as held:
            assert held
            assert store.get(make_key(index)) is None

    removal = upkeep.prune(store, Selection())
    assert removal.entries == []
    assert removal.leftovers >= len(doomed)
    assert store.names(r".*\.(partial|corrupt|tuning\.lock)") == []


def test_commands_import_no_heavy_package(tmp_path):
    filled(tmp_path, make_entry())
    script = (
        "import sys; from inductor_rocm.cli import main\n"
        "assert main(['cache', 'list']) == main(['cache', 'prune', '--stale']) == 0\n"
        "print('imported:', {'torch', 'triton', 'numpy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=child_environment(tmp_path), text=True)
    assert make_key().problem in output
    assert output.endswith("imported: set()\n")
