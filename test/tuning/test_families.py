"""A new length times only what could win, going by a length that was searched in full."""

import pytest
from rig import TARGET, task_of

from inductor_rocm.cache import families, upkeep
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.ops.gemm.shapes import dense_problem


def problem(rows, columns=48, depth=64, layout="rr"):
    return dense_problem((rows, columns, depth), "fp16", layout, bias=False)


@pytest.fixture
def tuned(rig):
    """At 40 rows, the second config has won, and the others have clearly lost."""
    assert problem(40).ranked(TARGET)[:3] == problem(44).ranked(TARGET)[:3]
    rig.claimed_seconds = {0: 2e-5, 1: 1e-5, 2: 3e-5, "library": 5e-5}
    rig.tune(problem(40))
    rig.built.clear()
    return rig


def test_only_the_winner_and_the_first_in_rank_race_the_libraries_again(tuned):
    tuned.claimed_seconds |= {0: 0.5e-5}
    entry = tuned.tune(problem(44))
    assert (tuned.built, entry.status) == ([1, 0], Status.COMPLETE)
    assert entry.best.config == problem(44).ranked(TARGET)[0]
    assert {trial.outcome for trial in entry.libraries} == {Outcome.TIMED}


def test_a_close_loser_races_again(rig):
    rig.claimed_seconds = {0: 1e-5, 1: 2e-5, 2: 1.05e-5}
    for rows in (40, 44):
        rig.tune(problem(rows))
    assert rig.built == [0, 1, 2, 0, 2]


def test_the_winner_is_checked_again(tuned):
    tuned.faults = {1: "misses one element"}
    entry = tuned.tune(problem(44))
    assert [trial.config for trial in entry.trials if trial.is_fault] == [
        problem(44).ranked(TARGET)[1]
    ]


def test_a_narrowed_search_narrows_no_other(tuned):
    task = task_of(problem(44), tuned.runtime)
    key = tuned.tune(task.problem).key
    assert families.load(Store(), key, task.family()).key.problem == str(problem(40))


@pytest.mark.parametrize("damage", [b"", b"../" * 11, b"0" * 32])
def test_an_unusable_note_is_ignored(tuned, damage):
    (note,) = Store().folder.glob(f"*{families.SUFFIX}")
    note.write_bytes(damage)
    tuned.tune(problem(44))
    assert tuned.built == [0, 1, 2]


def test_clearing_the_cache_leaves_no_note(tuned):
    upkeep.clear(Store())
    assert not Store().ids(families.SUFFIX)


@pytest.mark.parametrize(
    ("one", "other", "are_related"),
    [
        (problem(33), problem(64), True),
        (problem(64), problem(65), False),
        (problem(40), problem(40, columns=56), False),
        (problem(40), problem(40, depth=56), False),
        (problem(40, depth=100, layout="cr"), problem(40, depth=128, layout="cr"), True),
    ],
    ids=str,
)
def test_a_family_differs_only_in_its_tokens(one, other, are_related):
    assert (task_of(one).family() == task_of(other).family()) == are_related
