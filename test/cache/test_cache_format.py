"""What is written can be read, by this release and by every later one."""

from __future__ import annotations

import dataclasses
import io
import json
import shutil

import pytest
from cache_helpers import CONFIG, SAMPLES, make_entry, make_key
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_rocm.cache import exports, fields, schema
from inductor_rocm.cache.configs import decode_config, encode_config
from inductor_rocm.cache.entry import LIBRARIES, Entry, Key, Outcome, Status, Trial
from inductor_rocm.cache.errors import FormatError, InvalidData, NewerFormat
from inductor_rocm.cache.store import Store
from inductor_rocm.cache.transfer import read_export
from inductor_rocm.heuristics import AttentionConfig, GemmConfig, rank_gemm
from inductor_rocm.heuristics.conv import ConvConfig

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)

# Brackets, quotes and backslashes are what could fool the nesting check.
texts = st.text('[]{}"\\ aZ9,:é漢😀', max_size=40)
tiles = st.sampled_from((16, 32, 64, 128, 256))
configs = st.builds(
    GemmConfig,
    block_m=tiles,
    block_n=tiles,
    block_k=tiles,
    num_warps=st.sampled_from((1, 2, 4, 8)),
    num_stages=st.integers(1, 5),
    split_k=st.integers(1, 64),
)
results = {
    "outcome": st.sampled_from([outcome for outcome in Outcome if outcome is not Outcome.BEST]),
    "seconds": st.none() | st.floats(0, 100),
    "detail": texts,
}
trials = st.builds(Trial, config=configs, **results) | st.builds(
    Trial, config=st.none(), library=st.none() | st.sampled_from(LIBRARIES), **results
)
best = st.builds(Trial, config=configs, outcome=st.just(Outcome.BEST), seconds=st.floats(0, 100))
keys = st.builds(
    Key,
    **dict.fromkeys(("problem", "arch", "runtime", "torch", "triton", "template"), texts),
    cus=st.integers(1, 304),
    settings=st.dictionaries(texts, texts, max_size=3).map(lambda d: tuple(sorted(d.items()))),
)
entries = st.builds(
    Entry,
    **dict.fromkeys(("reason", "timed_problem", "run"), texts),
    key=keys,
    effort=st.sampled_from(("quick", "full")),
    status=st.sampled_from(Status),
    trials=st.tuples(st.lists(best, max_size=1), st.lists(trials, max_size=4)).map(
        lambda parts: (*parts[0], *parts[1])
    ),
    created=st.floats(0, 4e9),
    work_fraction=st.floats(0, 1),
)


@seeded
@given(entries)
def test_an_entry_survives_both_formats(entry):
    assert schema.load_entry(schema.dump_entry(entry)) == entry
    assert exports.load_export(io.BytesIO(exports.dump_export([entry, entry]))) == [entry, entry]


def test_every_field_of_the_classes_is_stored():
    trial = Trial(config=None, library="rocblas", outcome=Outcome.TIMED)
    stored = schema.encode_entry(dataclasses.replace(make_entry(), trials=(trial,)))
    for cls, data in ((Entry, stored), (Key, stored["key"]), (Trial, stored["trials"][0])):
        assert set(data) == {field.name for field in dataclasses.fields(cls)}


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_every_config_that_the_heuristics_offer_can_be_stored(arch):
    ranked = rank_gemm(arch, m=512, n=512, k=512)
    assert [decode_config(encode_config(config)) for config in ranked] == ranked


def test_a_config_field_that_is_left_out_takes_its_default():
    stored = {"block_m": 64, "block_n": 64, "block_k": 32, "num_warps": 4, "num_stages": 2}
    assert decode_config({"kind": "gemm", **stored}) == CONFIG


def test_true_does_not_pass_for_a_1_that_was_read_earlier():
    assert decode_config({**encode_config(CONFIG), "split_k": 1}) == CONFIG
    with pytest.raises(InvalidData, match="split_k is true"):
        decode_config({**encode_config(CONFIG), "split_k": True})


def test_every_part_of_the_key_changes_the_id():
    other = {"cus": 9, "settings": (("blas_library", "none"),)}
    changed = [make_key(**{f.name: other.get(f.name, "x")}) for f in dataclasses.fields(Key)]
    assert len({schema.entry_id(key) for key in (make_key(), *changed)}) == len(changed) + 1


def _places(node):
    """Yield every container and index in a JSON document."""
    if isinstance(node, dict | list):
        for index in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, index
            yield from _places(node[index])


@pytest.mark.parametrize(
    "junk",
    [
        True,
        -1,
        10**400,
        float("nan"),
        float("inf"),
        [[1]],
        {"a": {}},
        "\x1b[2J",
        "\ud800",
        "x" * 501,
    ],
    ids=lambda junk: fields.quote(junk)[:12],
)
def test_junk_in_any_field_is_refused_with_a_printable_message(junk):
    document = json.loads(schema.dump_entry(make_entry()))
    for container, index in _places(document):
        original, container[index] = container[index], junk
        with pytest.raises(FormatError) as refusal:
            schema.load_entry(json.dumps(document).encode())
        assert str(refusal.value).isprintable()
        assert len(str(refusal.value)) < 200
        container[index] = original


# Release 0.1 wrote the files in samples/v1. Never edit them: add a folder for a new version.


def _holds(read, stored):
    """Whether all that was stored was read. A later release may add fields to it."""
    if isinstance(stored, dict):
        return all(name in read and _holds(read[name], stored[name]) for name in stored)
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(_holds, read, stored))
    return read == stored


def test_a_version_1_export_opens_whole():
    path = SAMPLES / "v1" / "export.json"
    read = read_export(str(path))
    stored = json.loads(path.read_bytes())["entries"]
    assert _holds([schema.encode_entry(entry) for entry in read], stored)
    assert len({entry.status for entry in read}) == 4
    assert len({trial.outcome for entry in read for trial in entry.trials}) == 8


def test_version_1_also_has_an_outcome_that_the_samples_lack(tmp_path):
    text = (SAMPLES / "v1" / "export.json").read_text(encoding="utf-8")
    (tmp_path / "export.json").write_text(text.replace('"hung"', '"too-big"'), encoding="utf-8")
    read = read_export(str(tmp_path / "export.json"))
    assert Outcome.TOO_BIG in {trial.outcome for entry in read for trial in entry.trials}


def test_version_1_with_named_libraries_opens_whole():
    path = SAMPLES / "v1-libraries" / "export.json"
    read = read_export(str(path))
    assert _holds(list(map(schema.encode_entry, read)), json.loads(path.read_bytes())["entries"])
    assert [entry.library.library for entry in read] == ["hipblaslt", None, "rocblas"]
    assert [entry.winner() for entry in read] == [None, None, None]


def test_the_version_1_sample_with_attention_loads_whole():
    path = SAMPLES / "v1-attention" / "export.json"
    (read,) = read_export(str(path))
    assert _holds([schema.encode_entry(read)], json.loads(path.read_bytes())["entries"])
    assert read.winner().config == AttentionConfig(16, 64, 4, 2, splits=3, key_parts=2)


def test_the_version_1_sample_with_a_hip_kernel_loads_whole():
    path = SAMPLES / "v1-hip" / "export.json"
    (read,) = read_export(str(path))
    assert _holds([schema.encode_entry(read)], json.loads(path.read_bytes())["entries"])
    assert [str(trial.config) for trial in read.trials] == [
        "64x64x32 w4 s2 split_k=4 waves_per_eu=2 kpack=2 xcds=8",
        "hip 64x64x32 w4 s2",
    ]


def test_the_version_1_sample_with_a_convolution_loads_whole():
    path = SAMPLES / "v1-conv" / "export.json"
    (read,) = read_export(str(path))
    assert _holds([schema.encode_entry(read)], json.loads(path.read_bytes())["entries"])
    tile = {"block_m": 64, "block_n": 64, "block_k": 32}
    assert read.winner().config == ConvConfig(**tile, num_warps=4, num_stages=2, split_k=2)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"library": "tensile"}, NewerFormat),
        ({"library": ["rocblas"]}, InvalidData),
        ({"library": "rocblas", "config": encode_config(CONFIG)}, InvalidData),
    ],
)
def test_a_trial_names_a_known_library_or_has_a_config(change, error):
    trial = {"config": None, "outcome": "timed"} | change
    with pytest.raises(error, match="library"):
        schema.decode_entry(schema.encode_entry(make_entry()) | {"trials": [trial]})


def test_a_version_1_cache_answers_for_its_keys(tmp_path):
    store = Store(shutil.copytree(SAMPLES / "v1", tmp_path / "v1"))
    expected = read_export(str(store.directory / "export.json"))
    assert [store.get(entry.key) for entry in expected] == expected
    assert store.ids() == sorted(schema.entry_id(entry.key) for entry in expected)
