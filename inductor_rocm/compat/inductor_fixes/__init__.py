"""Correct the results that Inductor gets wrong, inside our compiles only.

Each module has one kind of fault, or of needless slowness. It offers `LOWERINGS`, registers a fix
with `corrects`, or has an `install` for a table of Inductor's. Fixes are put in once, and pass
through for any other compile.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from inductor_rocm.compat import hooks
from inductor_rocm.compat.inductor_fixes import (  # noqa: F401  # importing registers the fixes
    arg_reductions,
    asserts,
    average_pooling,
    code_pages,
    complex_numbers,
    first_builds,
    grouped_shapes,
    hidden_matmuls,
    index_folding,
    integer_bounds,
    integer_decompositions,
    max_pooling,
    needed_copies,
    negation,
    neutral_operands,
    overwritten_inputs,
    patterns,
    recomputed_attention,
    reductions,
    returned_views,
    saved_outputs,
    shared_values,
    signed_division,
    size_division,
    sorting,
    unique,
    weight_norm,
)
from inductor_rocm.compat.inductor_fixes.scope import CLAIMS, FIXES, corrected, in_force


def claim(is_ours: Callable[[str | None], bool]) -> None:
    """Put in the fixes that Dynamo needs before it calls a backend. `is_ours` gets its name."""
    size_division.install()
    grouped_shapes.install()
    CLAIMS.append(is_ours)


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    """In force round `compile_fx`, where AOTAutograd traces and decomposes the graph."""
    _install()
    with hooks.holding(in_force, True):
        yield


@contextlib.contextmanager
def while_lowering() -> Iterator[None]:
    """In force while one graph is lowered and its code is generated."""
    modules = average_pooling, complex_numbers, index_folding, max_pooling, reductions
    lowerings = {op: fix for module in modules for op, fix in module.LOWERINGS.items()}
    with while_tracing(), hooks.lowerings_in_force(lowerings):
        yield


@functools.cache
def _install() -> None:
    for owner, name, kind, fix in FIXES:
        stock = getattr(owner, name)
        function = corrected(stock.__func__ if kind is classmethod else stock, fix)
        setattr(owner, name, kind(function) if kind else function)
    hidden_matmuls.install()
    integer_decompositions.install()
    max_pooling.install()
    unique.install()
    weight_norm.install()
