"""How many rounds a race takes."""

from types import SimpleNamespace

import pytest

from inductor_rocm.tuning.race import race


@pytest.mark.parametrize(
    ("ours", "library", "rounds"),
    [
        (0.010, 0.020, 3),
        (0.010, 0.0103, 7),
        (0.200, 0.203, 3),
        (1e-5, 2e-5, 7),
        (1e-5, 1.03e-5, 21),
    ],
)
def test_a_close_call_with_the_library_gets_more_rounds(ours, library, rounds):
    seconds, done = {"ours": ours, "library": library}, []
    stopwatch = SimpleNamespace(round=lambda keys: done.append(1) or {x: seconds[x] for x in keys})
    times = race(stopwatch, dict.fromkeys(seconds), libraries=["library"], out_of_time=bool)
    assert (times, len(done)) == (seconds, rounds)
