"""An export loses nothing that its destination holds, and no command's output is cut in silence."""

from __future__ import annotations

import os
import subprocess
import sys

import pytest
from cache_helpers import child_environment, filled, make_entry, make_key
from systems import needs_posix, needs_symlinks

from inductor_rocm.cache import exports, transfer
from inductor_rocm.cache.entry import Status
from inductor_rocm.cache.errors import CacheIOError, WouldOverwrite
from inductor_rocm.cache.store import Store
from inductor_rocm.cache.transfer import read_export, write_export
from inductor_rocm.cli import main

ENTRIES = [make_entry(0), make_entry(1)]
EXPORT = exports.dump_export(ENTRIES)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "export.json").write_bytes(EXPORT)
    return path


def command(folder, *words, variables=(), **how):
    environment = child_environment(folder) | dict(variables)
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **how}
    words = [sys.executable, "-m", "inductor_rocm", *words]
    return subprocess.run(words, env=environment, check=False, **how)


@pytest.mark.parametrize(
    "entries",
    [[], ENTRIES[:1], [make_entry(2)], [ENTRIES[0], make_entry(1, status=Status.UNTIMED)]],
    ids=["none", "fewer", "others", "worse"],
)
def test_an_export_never_loses_an_earlier_ones_entries(entries, path):
    with pytest.raises(WouldOverwrite, match=r"would lose [12] of its 2 entries"):
        write_export(entries, str(path))
    assert path.read_bytes() == EXPORT
    write_export(entries, str(path), force=True)
    assert read_export(str(path)) == entries


def test_importing_first_keeps_both(path):
    filled(Store().directory, make_entry(1, status=Status.UNTIMED), make_entry(2))
    words = [["export"], ["import"], ["export"]]
    assert [main(["cache", *each, str(path)]) for each in words] == [1, 0, 0]
    assert set(read_export(str(path))) == {*ENTRIES, make_entry(2)}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
@needs_posix
def test_a_replaced_file_keeps_its_mode_and_its_links(mode, path):
    path.chmod(mode)
    (link := path.with_name("link")).symlink_to(path)
    os.link(path, other := path.with_name("other"))
    write_export([*ENTRIES, make_entry(2)], str(link))
    assert (len(read_export(str(path))), path.stat().st_mode & 0o777) == (3, mode)
    assert link.is_symlink()
    assert other.read_bytes() == EXPORT


@needs_symlinks
def test_a_read_only_file_and_a_loop_of_links_are_not_replaced(path, monkeypatch):
    (loop := path.with_name("loop")).symlink_to("loop")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write to anything
    for name in (path, loop):
        with pytest.raises(CacheIOError):
            write_export([], str(name), force=True)
    assert (path.read_bytes(), loop.is_symlink()) == (EXPORT, True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_file_that_is_linked_in_a_locks_place_is_not_emptied(link, path):
    store = Store()
    store.folder.mkdir()
    for name in ("inductor-rocm.lock", f"{'0' * 32}.tuning.lock"):
        link(path, store.folder / name)
    assert main(["cache", "import", str(path)]) == main(["cache", "clear"]) == 0
    assert path.read_bytes() == EXPORT


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
@needs_posix
def test_standard_output_by_another_name_is_appended_to(name, tmp_path):
    filled(tmp_path / "cache", ENTRIES[0])
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    with open(log, "ab") as out:
        done = command(tmp_path / "cache", "cache", "export", name, "--force", stdout=out)
    assert (done.returncode, done.stderr) == (0, b"")
    assert log.read_bytes() == b"earlier\n" + exports.dump_export(ENTRIES[:1])


@pytest.mark.parametrize(
    ("words", "fault", "unbuffered"),
    [
        ("cache export -", "part", "1"),
        ("cache export -", "part", ""),
        ("cache export -", "pipe", ""),
        ("cache list --json", "part", "1"),
        ("cache path", "pipe", "1"),
        ("cache stats", "closed", ""),
        ("configs --archs", "part", ""),
        ("--help", "part", "1"),
        ("cache --help", "pipe", ""),
    ],
)
def test_lost_output_is_a_failure_with_a_message_of_one_line(words, fault, unbuffered, tmp_path):
    resource = pytest.importorskip("resource", reason="the faults are made between fork and exec")
    filled(tmp_path, *ENTRIES)
    reader, writer = os.pipe()
    os.close(reader)
    prepare = {
        "part": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),  # a disk fills up
        "pipe": lambda: os.dup2(writer, 1),
        "closed": lambda: os.close(1),
    }
    variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    with open(tmp_path / "out", "wb") as out, open(writer, "wb"):
        how = {"stdout": out, "preexec_fn": prepare[fault]}
        done = command(tmp_path, *words.split(), variables=variables, **how)
    (line,) = done.stderr.decode().splitlines()
    assert (done.returncode, "cannot write to standard output" in line) == (1, True)


@needs_posix
def test_the_status_is_the_same_where_the_message_is_lost_too(tmp_path):
    with open("/dev/full", "wb") as full:
        assert command(tmp_path, "cache", "path", stdout=full, stderr=full).returncode == 1


@needs_posix
def test_an_ascii_locale_gets_a_listing_and_a_paths_own_bytes(tmp_path):
    folder = tmp_path / "caf\u00e9"
    filled(folder, make_entry(key=make_key(problem="mm \u00e9")))
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    assert rb"mm \xe9" in command(folder, "cache", "list", variables=variables).stdout
    assert command(folder, "cache", "path", variables=variables).stdout == bytes(folder) + b"\n"


@pytest.mark.parametrize(
    ("error", "words"), [(MemoryError(), "out of memory"), (OSError(5, "I/O error"), "I/O error")]
)
def test_a_shortage_is_a_message(error, words, path, monkeypatch, capsys):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(transfer, "merge", fail)
    assert main(["cache", "import", str(path)]) == 1
    assert words in capsys.readouterr().err


def test_a_closed_standard_input_is_a_message(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["cache", "import", "-"]) == 1
    assert "standard input: it is closed" in capsys.readouterr().err
