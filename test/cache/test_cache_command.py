"""`inductor-rocm cache`, as a user runs it."""

from __future__ import annotations

import dataclasses
import errno
import io
import json
import os
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
from cache_helpers import CONFIG, file_of, filled, make_entry, make_key, make_newer, snapshot
from systems import needs_symlinks

from inductor_rocm.cache.entry import Outcome, Status, Trial
from inductor_rocm.cache.exports import dump_export
from inductor_rocm.cache.schema import entry_id
from inductor_rocm.cache.store import LOCK, Store
from inductor_rocm.cli import main

OLD = make_entry(0)
UNTIMED = make_entry(1, status=Status.UNTIMED, trials=(), key=make_key(1, arch="gfx1101"))
RECENT = make_entry(2, created=time.time(), key=make_key(2, torch="2.0.0+rocm", triton="3.1.0"))
ALL = [RECENT, UNTIMED, OLD]


def ids(*entries):
    return [entry_id(entry.key) for entry in entries]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path / "cache"))
    return filled(tmp_path / "cache", *ALL)


@pytest.fixture
def run(store, capsys):
    """Run the command and check its status. Return its output, parsed if it is JSON."""

    def run(*arguments, status=0):
        try:
            actual = main(["cache", *map(str, arguments)])
        except SystemExit as stop:
            actual = stop.code
        out, err = capsys.readouterr()
        assert actual == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return run


def install(monkeypatch, versions):
    def version(name):
        if name not in versions:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(metadata, "version", version)


def test_path(run, store):
    assert run("path") == f"{store.directory}\n"
    assert run("path", "--json") == {"path": str(store.directory)}


@pytest.mark.parametrize("action", ["path", "list", "stats", "verify", "prune", "clear"])
def test_a_cache_that_does_not_exist_is_empty_and_is_not_created(
    run, tmp_path, monkeypatch, action
):
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path / "none"))
    assert run(action)
    assert isinstance(run(action, "--json"), dict | list)
    assert not (tmp_path / "none").exists()


def test_list_is_newest_first_and_names_the_choice(run):
    _, *rows = run("list").splitlines()
    assert [row.split()[0] for row in rows] == [full[:12] for full in ids(*ALL)]
    assert f"{CONFIG}  1.000 ms" in rows[0]
    assert [row["choice"] for row in run("list", "--json")] == ["template", None, "template"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["--arch", "GFX1101:xnack-"], [UNTIMED]),
        (["--arch", "RX 7800 XT"], [UNTIMED]),
        (["--arch", "gfx0000", "--arch", "gfx1101"], ALL),
        (["--status", "complete"], [RECENT, OLD]),
        (["--older-than", "30d"], [UNTIMED, OLD]),
        (["--older-than", "1h", "--status", "complete"], [OLD]),
        (["--stale"], [UNTIMED, OLD]),
        (["--status", "reduced"], []),
    ],
)
def test_list_export_and_prune_agree_on_filters(run, store, monkeypatch, filters, expected):
    install(monkeypatch, {"torch": "2.0.0+rocm", "pytorch-triton-rocm": "3.1.0+git1234"})
    assert [row["id"] for row in run("list", "--json", *filters)] == ids(*expected)
    assert len(json.loads(run("export", "-", *filters))["entries"]) == len(expected)

    generation, before = store.generation(), snapshot(store.directory)
    assert run("prune", "--dry-run", "--json", *filters)["entries"] == sorted(ids(*expected))
    assert snapshot(store.directory) == before
    assert run("prune", "--json", *filters)["entries"] == sorted(ids(*expected))
    assert set(store.ids()) == set(ids(*ALL)) - set(ids(*expected))
    assert (store.generation() != generation) == bool(expected)


@pytest.mark.parametrize(
    ("tritons", "stale"), [({"triton-rocm": "3.2.0"}, 3), ({"triton": "3.1.0rc1"}, 2), ({}, 2)]
)
def test_another_triton_is_stale_but_one_that_is_not_found_is_not(run, monkeypatch, tritons, stale):
    install(monkeypatch, {"torch": "2.0.0+rocm", **tritons})
    assert len(run("list", "--stale", "--json")) == stale


def test_nothing_is_pruned_as_stale_without_torch(run, store, monkeypatch):
    install(monkeypatch, {})
    assert "torch is not installed" in run("prune", "--stale", status=1)
    assert len(store.ids()) == len(ALL)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "ACTION"),
        (["prune", "--older-than", "30"], 2, "30d"),
        (["prune", "--arch", ""], 2, "unknown arch"),
        (["list", "--status", "done"], 2, "cut-short"),
        (["show", ""], 2, "Give more digits"),
        (["show", "../x"], 1, "cache list"),
        (["import", "missing/export.json"], 1, "No such file"),
        (["export", "missing/export.json"], 1, "a directory that exists"),
        (["export", "."], 2, "not a regular file"),
    ],
)
def test_mistakes_are_explained(run, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in run(*arguments, status=status)


def test_show_says_why_each_candidate_lost(run, store):
    def trial(group_m, outcome, seconds=None, detail=""):
        config = dataclasses.replace(CONFIG, group_m=group_m)
        return Trial(config=config, outcome=outcome, seconds=seconds, detail=detail)

    expected = {
        Trial(config=None, outcome=Outcome.TIMED, seconds=0.001): "chosen",
        trial(1, Outcome.BEST, 0.00099): "within 2% of the library, which wins a tie",
        trial(2, Outcome.TIMED, 0.0015): "50.0% slower",
        trial(3, Outcome.WRONG, detail="NaN at row 3"): "gave a wrong answer: NaN at row 3",
        trial(4, Outcome.TOO_FAST, 1e-9): "faster than the hardware can be",
        trial(5, Outcome.FAILED, detail="no LDS"): "failed to build or launch: no LDS",
        trial(6, Outcome.CRASHED): "crashed the compiler",
        trial(7, Outcome.HUNG): "did not finish",
        trial(10, Outcome.TOO_BIG, detail="it spills"): "does not fit the chip: it spills",
        trial(9, Outcome.NOT_TIMED): "not timed",
    }
    assert {trial.outcome for trial in expected} == set(Outcome)
    store.put(entry := make_entry(3, trials=tuple(expected)))
    prefix = entry_id(entry.key)[:6].upper()

    data = run("show", prefix, "--json")
    assert data["choice"] == "library"
    assert [trial["result"] for trial in data["trials"]] == list(expected.values())
    lines = run("show", prefix).splitlines()
    for trial, result in expected.items():
        name = f"group_m={trial.config.group_m} " if trial.config else "library "
        assert any(name in line and line.endswith(result) for line in lines)


def test_stats(run, store):
    make_newer(file_of(store, OLD))
    data = run("stats", "--json")
    assert (data["entries"], data["template_wins"], data["unusable"]) == (2, 1, {"newer": 1})
    assert data["by_status"] == {"complete": 1, "untimed": 1}
    assert (data["oldest"], data["newest"]) == (UNTIMED.created, RECENT.created)
    assert data["bytes"] == sum(file_of(store, entry).stat().st_size for entry in ALL)
    assert "torch 2.0.0+rocm, Triton 3.1.0" in run("stats")


def test_verify_finds_what_prune_then_deletes(run, store):
    file_of(store, OLD).write_text("{")
    make_newer(file_of(store, UNTIMED))
    before = snapshot(store.directory)
    assert "cache prune" in run("verify", status=1)
    found = {item["path"]: item["state"] for item in run("verify", "--json", status=1)["unusable"]}
    assert found == {str(file_of(store, OLD)): "corrupt", str(file_of(store, UNTIMED)): "newer"}
    assert snapshot(store.directory) == before

    assert run("prune", "--json")["entries"] == ids(OLD)
    assert run("verify", "--json")["sound"] == 1


def test_list_and_show_warn_of_unusable_entries(run, store):
    file_of(store, OLD).write_text("{")
    output = run("list")
    assert "inductor-rocm: warning: the tuning entry" in output
    assert RECENT.key.problem in output
    make_newer(file_of(store, UNTIMED))
    assert "later release" in run("show", *ids(UNTIMED), status=1)
    assert run("prune", "--json")["leftovers"] == 1


@needs_symlinks
def test_clear_deletes_only_our_files(run, store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (store.folder / f"{'1' * 32}.tuning.json").mkdir()
    (store.folder / "link").symlink_to(outside)
    theirs = [
        store.directory / "notes.txt",
        store.directory / file_of(store, OLD).name,
        store.folder / f"{'0' * 32}.json",
        store.folder / "model.tuning.json",
        store.folder / "upload.partial",
        store.folder / f"{'1' * 32}.tuning.json" / "inside",
        outside / file_of(store, OLD).name,
    ]
    for path in theirs:
        path.write_text("theirs")
    store.path("2" * 32).symlink_to(theirs[-1])
    store.path("2" * 32, LOCK).symlink_to(theirs[-1])
    generation = store.generation()

    assert "Deleted 4 entries" in run("clear")
    assert store.ids() == []
    assert [path.read_text() for path in theirs] == ["theirs"] * len(theirs)
    assert store.generation() != generation


@needs_symlinks
def test_clear_does_not_follow_a_link_out_of_the_cache(run, store, tmp_path):
    store.folder.symlink_to(store.folder.rename(tmp_path / "elsewhere"))
    assert "symbolic link" in run("clear", status=1)
    assert len(store.ids()) == len(ALL)


def test_clear_leaves_a_held_lock_working(run, store):
    with store.lock(OLD.key, timeout=0):
        with store.lock(RECENT.key, timeout=0):
            pass
        run("clear")
        assert store.ids(LOCK) == ids(OLD)
        with store.lock(OLD.key, timeout=0) as held:
            assert not held


def test_clear_deletes_a_newer_entry_only_when_told_to(run, store):
    make_newer(file_of(store, OLD))
    assert "Left 1 entry from a later release intact" in run("clear")
    assert run("clear", "--all", "--json")["entries"] == ids(OLD)


def test_clear_on_a_read_only_disk_fails(run, monkeypatch):
    def unlink(path, missing_ok=False):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "unlink", unlink)
    assert "Read-only file system" in run("clear", status=1)


def test_an_export_warms_another_cache(run, tmp_path, monkeypatch):
    export = tmp_path / "export.json"
    assert run("export", export, "--json")["entries"] == 3
    assert "3 sound" in run("verify", export)
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path / "other"))
    assert "3 added" in run("import", export)
    assert [Store().get(entry.key) for entry in ALL] == ALL

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(export.read_bytes())))
    assert run("import", "-", "--json") == {"added": 0, "improved": 0, "kept": 3, "newer_kept": 0}


def test_an_import_with_one_bad_entry_writes_nothing(run, store, tmp_path):
    (export := tmp_path / "export.json").write_bytes(
        dump_export([make_entry(10), make_entry(11, effort="heroic")])
    )
    before = snapshot(store.directory)
    assert 'entries[1], effort is "heroic"' in run("import", export, status=1)
    assert snapshot(store.directory) == before
