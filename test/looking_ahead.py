"""Have an emulated compile guess a graph's later problems, as only a tuner with a clock does."""

import copy
import functools
from types import SimpleNamespace

from inductor_rocm import backend
from inductor_rocm.compat import compile as inductor
from inductor_rocm.ops import foresight
from inductor_rocm.tuning import tuner
from inductor_rocm.tuning.selection import Selector


def in_every_compile(monkeypatch):
    """The guesses are made from the joint graph and while lowering, and nothing is built."""
    run, timing = backend._Compile.run, Selector.timing

    def foreseeing(compile_, compile_extended, *args, options, **kwargs):
        selector = copy.copy(compile_._selectors[0])
        if not any(map(selector.is_timed, compile_._runtimes)):
            selector.is_timed, selector.tuner = bool, SimpleNamespace(foresee=list)
            options |= foresight.starting_builds(
                compile_._ops, selector, compile_._runtimes, options
            )
        return compile_extended(*args, options=options, **kwargs)

    def running(compile_, *args):
        with monkeypatch.context() as patch:
            extended = functools.partial(foreseeing, compile_, inductor.compile_extended)
            patch.setattr(inductor, "compile_extended", extended)
            return run(compile_, *args)

    def guessing(selector, task, upcoming=()):
        if not selector.is_timed(task.runtime):
            tuner._as_far_as_known(upcoming)
        return timing(selector, task, upcoming)

    monkeypatch.setattr(backend._Compile, "run", running)
    monkeypatch.setattr(Selector, "timing", guessing)
