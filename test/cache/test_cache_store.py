"""The store never fails a compile, whatever has happened to its disk."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import threading
import warnings

import pytest
from cache_helpers import CONFIG, file_of, filled, make_entry, make_key, make_newer
from systems import needs_posix

from inductor_rocm.cache import fields, files
from inductor_rocm.cache.entry import Outcome, Trial
from inductor_rocm.cache.store import SET_ASIDE, Store
from inductor_rocm.errors import (
    CacheUnavailableWarning,
    CorruptEntryWarning,
    NewerEntryWarning,
)

pytestmark = pytest.mark.filterwarnings("error::inductor_rocm.errors.CacheWarning")


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@needs_posix
def test_the_directory_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Store().directory == tmp_path / ".cache" / "inductor_rocm"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert Store().directory == tmp_path / "xdg" / "inductor_rocm"
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", "~/chosen")
    assert Store().directory == tmp_path / "chosen"


@pytest.mark.skipif(os.name != "nt", reason="is about Windows")
def test_the_directory_on_windows(tmp_path, monkeypatch):
    monkeypatch.delenv("INDUCTOR_ROCM_CACHE_DIR")
    assert Store().directory.parts[-4:] == ("AppData", "Local", "inductor_rocm", "Cache")


def test_an_entry_is_replaced_while_another_process_reads_it(tmp_path):
    store = filled(tmp_path, make_entry())
    with open(file_of(store, make_entry()), "rb") as reader:
        threading.Timer(0.2, reader.close).start()
        assert store.put(make_entry(effort="full"))
    assert store.get(make_key()).effort == "full"


def test_the_latest_entry_for_a_key_is_returned(tmp_path):
    filled(tmp_path, make_entry(0), make_entry(1), make_entry(0, effort="full"))
    found = [Store(tmp_path).get(make_key(index)) for index in range(3)]
    assert found == [make_entry(0, effort="full"), make_entry(1), None]


def test_other_users_can_read_what_is_written(tmp_path):
    previous = os.umask(0o022)
    try:
        store = filled(tmp_path, make_entry())
    finally:
        os.umask(previous)
    assert file_of(store, make_entry()).stat().st_mode & stat.S_IROTH


def test_a_compilers_output_is_tidied_and_keeps_both_ends(tmp_path):
    detail = "Traceback\n\x1b[31m" + "x" * 10**5 + "\udcff\nout of registers"
    trial = Trial(config=CONFIG, outcome=Outcome.FAILED, detail=detail)
    entry = filled(tmp_path, make_entry(trials=(trial,), reason=detail)).get(make_key())
    for text in (entry.reason, entry.trials[0].detail):
        assert text.startswith("Traceback ")
        assert text.endswith(" out of registers")
        assert text.isprintable()
        assert len(text) <= fields.MAX_TEXT


def test_keys_with_unstorable_text_stay_apart(tmp_path):
    values = ["a\nb", "a\tb", "a b", "\udcff", "x" * 600 + "1" + "x" * 600, "x" * 1201]
    entries = [
        make_entry(index, key=make_key(settings=(("TRITON_X", value),)))
        for index, value in enumerate(values)
    ]
    store = filled(tmp_path, *entries)
    assert [store.get(entry.key) for entry in entries] == entries


def test_an_entry_that_could_not_be_read_back_is_not_written(tmp_path):
    store = filled(tmp_path, make_entry())
    trial = Trial(config=CONFIG, outcome=Outcome.BEST, seconds=float("nan"))
    with pytest.warns(CacheUnavailableWarning, match="seconds is NaN"):
        assert not store.put(make_entry(trials=(trial,)))
    assert store.get(make_key()) == make_entry()


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:100],
    "zeroed": lambda content: bytes(len(content)),
    "binary": lambda content: b"\xff\xfe\xfd" + content,
    "deeply nested": lambda content: b"[" * 100_000,
    "huge": lambda content: content + b" " * 2**22,
    "bad tile": lambda content: content.replace(b'"block_m":64', b'"block_m":65'),
    "misspelt field": lambda content: content.replace(b'"trials"', b'"trails"'),
    "another key": lambda content: content.replace(b'"cus":8', b'"cus":9'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_entry_is_set_aside_and_the_rest_load(tmp_path, damage):
    store = filled(tmp_path, make_entry(0), make_entry(1))
    path, generation = file_of(store, make_entry(0)), store.generation()
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))

    with pytest.warns(CorruptEntryWarning, match=f"{path.name} is corrupt"):
        assert [entry for _, entry in store.entries()] == [make_entry(1)]
    assert [store.path(i, SET_ASIDE).read_bytes() for i in store.ids(SET_ASIDE)] == [damaged]
    assert store.generation() != generation
    assert store.get(make_key(0)) is None  # and without a second warning
    assert store.put(make_entry(0))


def test_an_entry_repaired_while_we_wait_for_the_lock_is_not_set_aside(tmp_path, monkeypatch):
    store = filled(tmp_path, make_entry())
    file_of(store, make_entry()).write_text("{")

    def writing_after_another_writer():
        Store(tmp_path).put(make_entry())
        return Store(tmp_path).writing()

    monkeypatch.setattr(store, "writing", writing_after_another_writer)
    assert store.get(make_key()) == make_entry()


def test_a_corrupt_entry_on_a_read_only_disk_is_ignored(tmp_path, monkeypatch):
    store = filled(tmp_path, make_entry())
    generation = store.generation()
    file_of(store, make_entry()).write_text("{")
    monkeypatch.setattr(os, "replace", failing(errno.EROFS))
    with pytest.warns(CorruptEntryWarning, match="cannot be moved"):
        assert store.get(make_key()) is None
    assert store.get(make_key()) is None
    assert store.generation() == generation


def test_an_unreadable_entry_is_not_taken_for_corrupt(tmp_path, monkeypatch):
    store = filled(tmp_path, make_entry())
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_at_most", failing(errno.EACCES))
        with pytest.warns(CacheUnavailableWarning, match="Permission denied"):
            assert store.get(make_key()) is None
    assert store.get(make_key()) == make_entry()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (b'"version":1', b'"version":2', "version 2"),
        (b'"kind":"gemm"', b'"kind":"future"', "future"),
        (b'"split_k"', b'"future_k":2,"split_k"', "future_k"),
    ],
)
def test_a_later_releases_entry_is_left_intact(tmp_path, old, new, named):
    store = filled(tmp_path, make_entry())
    path = file_of(store, make_entry())
    path.write_bytes(content := path.read_bytes().replace(old, new))
    with pytest.warns(NewerEntryWarning, match=named):
        assert store.get(make_key()) is None
    assert not store.put(make_entry())
    assert path.read_bytes() == content


def test_put_warns_of_a_newer_entry_too(tmp_path):
    store = filled(tmp_path, make_entry())
    make_newer(file_of(store, make_entry()))
    with pytest.warns(NewerEntryWarning, match="Upgrade"):
        assert not store.put(make_entry())


def test_an_unwritable_directory_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(3):
            with store.lock(make_key(index), timeout=0) as held:
                assert held
                assert not Store(store.directory).put(make_entry(index))
                assert store.get(make_key(index)) is None
    assert [warning.category for warning in caught] == [CacheUnavailableWarning]
    assert "INDUCTOR_ROCM_CACHE_DIR" in str(caught[0].message)
    generation = store.generation()
    store.invalidate()
    assert store.generation() == generation


def test_a_full_disk_keeps_the_earlier_entry_and_no_partial_file(tmp_path, monkeypatch):
    store = filled(tmp_path, make_entry())
    generation = store.generation()
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    with pytest.warns(CacheUnavailableWarning, match="No space left"):
        assert not store.put(make_entry(effort="full"))
    assert store.get(make_key()) == make_entry()
    assert store.names(files.PARTIAL_NAME) == []
    store.invalidate()
    assert store.generation() != generation


def test_the_generation_changes_only_when_it_should(tmp_path):
    store = Store(tmp_path / "cache")
    seen = [store.generation()]
    store.put(make_entry())
    assert Store(store.directory).generation() == seen[0]
    store.invalidate()
    seen.append(store.generation())
    shutil.rmtree(store.directory)
    seen.append(store.generation())
    assert len(set(seen)) == 3


def test_locks_are_per_key_and_allow_reads_and_writes(tmp_path):
    store = Store(tmp_path)
    with store.lock(make_key(0), timeout=0) as first, store.lock(make_key(1), timeout=0) as second:
        assert (first, second) == (True, True)
        assert store.put(make_entry(0))
        with Store(tmp_path).lock(make_key(0), timeout=0.02) as again:
            assert not again
    with store.lock(make_key(0), timeout=0) as again:
        assert again


def test_an_error_under_a_lock_propagates_and_frees_it(tmp_path):
    store = Store(tmp_path)
    with pytest.raises(OSError, match="from the tuner"), store.lock(make_key(), timeout=0):
        raise OSError("from the tuner")
    with store.lock(make_key(), timeout=0) as held:
        assert held
