"""Time rivals side by side, spending rounds only on those that might still win."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Container, Hashable, Mapping
from typing import TypeVar

from inductor_rocm.runtime.stopwatch import Stopwatch

Key = TypeVar("Key", bound=Hashable)

# After this many rounds, a rival this much slower than the leader of its side is dropped.
_CUTS = {2: 1.3, 5: 1.08}
_MIN_ROUNDS, _MAX_ROUNDS = 3, 21
_SETTLED_ROUNDS = 7  # suffice once no two that are left are close
_ENOUGH_SECONDS = 0.03  # of the leader's kernel time; long kernels need few rounds
_PATIENCE_IF_CLOSE = 10  # with the library; under a long kernel the card's clock swings by 7%


def contenders(times: Mapping[Key, float]) -> list[Key]:
    """Those that a race with these times would have run to the end."""
    return [key for key in times if times[key] <= min(_CUTS.values()) * min(times.values())]


def race(
    stopwatch: Stopwatch,
    launches: Mapping[Key, Callable[[], object]],
    *,
    libraries: Container[Key],
    out_of_time: Callable[[], bool],
) -> dict[Key, float]:
    """Return each launch's median time. The best of `libraries` and of the rest run to the end.

    Rivals take turns within each round, so that a drifting clock speed affects them alike.
    """
    samples: dict[Key, list[float]] = {key: [] for key in launches}
    running = list(launches)
    for done in range(1, _MAX_ROUNDS + 1):
        for key, seconds in stopwatch.round({key: launches[key] for key in running}).items():
            samples[key].append(seconds)
        fastest = {key: min(samples[key]) for key in running}
        sides = {key: key in libraries for key in running}
        leaders = {key: min(fastest[k] for k in running if sides[k] == sides[key]) for key in sides}
        leader = min(fastest.values())
        is_close = len({sides[key] for key in contenders(fastest)}) > 1 and done < _SETTLED_ROUNDS
        enough = _ENOUGH_SECONDS * (_PATIENCE_IF_CLOSE if is_close else 1)
        if out_of_time() or (done >= _MIN_ROUNDS and done * leader >= enough):
            break
        if cut := _CUTS.get(done):
            running = [key for key in running if fastest[key] <= cut * leaders[key]]
        has_one_a_side = len(running) == len({sides[key] for key in running})
        if done >= _SETTLED_ROUNDS and has_one_a_side and len(contenders(fastest)) == 1:
            break
        running.append(running.pop(0))  # nobody always goes first
    return {key: statistics.median(times) for key, times in samples.items()}
