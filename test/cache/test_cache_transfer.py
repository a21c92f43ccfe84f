"""Exports, and imports of files that other tools have rewritten or that are not exports at all."""

from __future__ import annotations

import codecs
import errno
import itertools
import json
import os

import pytest
from cache_helpers import CONFIG, file_of, filled, make_entry, make_key, make_newer, snapshot
from systems import needs_posix

from inductor_rocm.cache import exports
from inductor_rocm.cache.entry import Outcome, Status, Trial
from inductor_rocm.cache.errors import CacheIOError, InvalidData, NewerFormat, WouldOverwrite
from inductor_rocm.cache.store import Store
from inductor_rocm.cache.transfer import Merge, merge, read_export, write_export
from inductor_rocm.errors import InvalidValue

ENTRIES = [make_entry(0), make_entry(1, reason='é漢 "[[[[[[[[[[[[[[[[[[[[ \\')]
EXPORT = exports.dump_export(ENTRIES)
PRETTY = json.dumps(json.loads(EXPORT), indent=4, ensure_ascii=False).replace("\n", "\r\n")


def read(tmp_path, content):
    (path := tmp_path / "export.json").write_bytes(content)
    return read_export(str(path))


REWRITTEN = {
    "BOM and CRLF": codecs.BOM_UTF8 + PRETTY.encode(),
    "PowerShell": codecs.BOM_UTF16_LE + PRETTY.encode("utf-16-le"),
    "big-endian": codecs.BOM_UTF16_BE + PRETTY.encode("utf-16-be"),
    "sorted and escaped": json.dumps(json.loads(EXPORT), sort_keys=True).encode(),
    "all numbers floats": json.dumps(json.loads(EXPORT, parse_int=float)).encode(),
    "whole floats as integers": EXPORT.replace(b".0,", b","),
}


@pytest.mark.parametrize("how", REWRITTEN)
def test_a_rewritten_export_reads_the_same(tmp_path, how):
    assert REWRITTEN[how] != EXPORT
    assert exports.dump_export(read(tmp_path, REWRITTEN[how])) == EXPORT


def edited(old, new):
    """Change the last entry only."""
    before, found, after = EXPORT.rpartition(old)
    assert found
    return before + new + after


REFUSED = {
    "it is empty": b" \r\n",
    "cut short": EXPORT[:-30],
    "not UTF-8 or UTF-16": edited("é".encode(), b"\xe9"),
    "top level is a list": b"[]",
    "format is null": b'{"name": "package.json"}',
    "version is 0": edited(b'"version":1', b'"version":0'),
    "entries is null": EXPORT[: EXPORT.index(b"[")] + b"null}",
    "nests deeper than the limit of 16": b"[" * 10**6,
    "nests deeper": b"[[]," * 16 + b"1" + b"]" * 16,
    "nests deeper than": b"[[]," * 10**5,
    '"cus" twice': edited(b'"cus":8', b'"cus":8,"cus":9'),
    r"entries\[1\], in trials\[0\], config.block_m is 48": edited(b'_m":64', b'_m":48'),
    "config.num_warps is .4; import os.": edited(b'_warps":4', b'_warps":"4; import os"'),
    "config.num_stages is 2.5": edited(b'_stages":2', b'_stages":2.5'),
    "config.kind is .GEMM.": edited(b'"gemm"', b'"GEMM"'),
    "config.group_m is 0": edited(b'"group_m":8', b'"group_m":0'),
    'config lacks the field "block_k"': edited(b'"block_k":32,', b""),
    "seconds is Infinity": edited(b"0.002", b"1e999"),
    "status is .done.": edited(b'"complete"', b'"done"'),
    'only one of the trials may be "best"': edited(b'"timed"', b'"best"'),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_export_is_refused_with_its_cause_and_the_fix(tmp_path, cause):
    with pytest.raises(InvalidData, match=f"export.json .*{cause}.*`inductor-rocm cache export`"):
        read(tmp_path, REFUSED[cause])


def test_the_size_limit_holds_for_reading_and_for_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "MAX_BYTES", len(EXPORT))
    assert read(tmp_path, EXPORT) == ENTRIES
    with pytest.raises(InvalidData, match="larger than the limit"):
        read(tmp_path, EXPORT + b" ")
    with pytest.raises(InvalidValue, match="in parts"):
        write_export(ENTRIES * 2, str(tmp_path / "large.json"))


def test_a_newer_export_is_refused_by_name_whatever_it_holds(tmp_path):
    content = b'{"format": "inductor-rocm-tuning-export", "version": 7, "tables": {}}'
    with pytest.raises(NewerFormat, match=r"inductor-rocm-tuning-export version 7.*Upgrade"):
        read(tmp_path, content)
    with pytest.raises(WouldOverwrite, match="later release"):
        write_export(ENTRIES, str(tmp_path / "export.json"))
    assert (tmp_path / "export.json").read_bytes() == content


def test_no_imported_string_reaches_a_path(tmp_path):
    text = "../../escaped"
    key = make_key(problem=text, arch=text, template=text, torch=text, settings=((text, text),))
    store = Store(tmp_path / "a" / "b")
    assert merge(store, [make_entry(key=key, run=text)]) == Merge(added=1)
    assert {path.parent for path in snapshot(tmp_path)} == {store.folder}
    assert not any("escaped" in path.name for path in tmp_path.rglob("*"))


WORST_FIRST = [
    make_entry(status=Status.UNTIMED, effort="full"),
    make_entry(status=Status.CUT_SHORT),
    make_entry(status=Status.REDUCED, work_fraction=0.25),
    make_entry(status=Status.REDUCED, work_fraction=0.5),
    make_entry(status=Status.COMPLETE),
    make_entry(status=Status.COMPLETE, effort="full"),
]


def test_an_import_keeps_the_better_entry(tmp_path):
    for (i, old), (j, new) in itertools.product(enumerate(WORST_FIRST), repeat=2):
        store = filled(tmp_path, old)
        generation = store.generation()
        assert merge(store, [new]) == (Merge(improved=1) if j > i else Merge(kept=1))
        assert store.get(make_key()) == WORST_FIRST[max(i, j)]
        assert (store.generation() != generation) == (j > i)


def test_an_import_does_not_bring_back_a_kernel_that_was_wrong_here(tmp_path):
    store = filled(tmp_path, make_entry(trials=(Trial(config=CONFIG, outcome=Outcome.WRONG),)))
    assert merge(store, [make_entry(effort="full")]) == Merge(kept=1)


def test_an_import_replaces_a_corrupt_entry_but_not_a_newer_one(tmp_path):
    store = filled(tmp_path, *ENTRIES)
    file_of(store, ENTRIES[0]).write_text("{")
    newer = make_newer(file_of(store, ENTRIES[1]))
    assert merge(store, ENTRIES) == Merge(improved=1, newer_kept=1)
    assert store.get(ENTRIES[0].key) == ENTRIES[0]
    assert file_of(store, ENTRIES[1]).read_bytes() == newer


def test_an_import_that_cannot_write_fails(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheIOError, match="0 of 2 entries were saved"):
        merge(Store(tmp_path / "file" / "cache"), ENTRIES)


def test_an_export_replaces_only_an_export_unless_forced(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text('{"mine": 1}')
    with pytest.raises(WouldOverwrite, match="--force"):
        write_export(ENTRIES, str(path))
    assert path.read_text() == '{"mine": 1}'
    write_export(ENTRIES[:1], str(path), force=True)
    write_export(ENTRIES, str(path))
    assert read_export(str(path)) == ENTRIES


@needs_posix
def test_an_export_never_replaces_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InvalidValue, match="not a regular file"):
        write_export(ENTRIES, str(pipe), force=True)
    assert pipe.is_fifo()


def test_an_export_to_a_full_disk_leaves_the_earlier_one(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "export.json").write_bytes(EXPORT)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CacheIOError, match="No space left"):
        write_export([*ENTRIES, make_entry(2)], str(path))
    assert snapshot(tmp_path) == {path: EXPORT}
