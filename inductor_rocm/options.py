"""The backend's options: from `torch.compile` and the environment to one validated value."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inductor_rocm.errors import (
    InvalidValue,
    UnknownArch,
    UnknownOption,
    hint,
)
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.support.quantities import parse_seconds, parse_size, unquoted

ENV_PREFIX = "INDUCTOR_ROCM_"

# The `tune` that each mode stands for. Their other effects are in `compat.settings`.
MODES: Mapping[str, str] = {
    "default": "quick",
    "reduce-overhead": "quick",
    "max-autotune": "full",
    "max-autotune-no-cudagraphs": "full",
    "lite": "off",
}
CHOICES: Mapping[str, tuple[str, ...]] = {
    "tune": ("off", "quick", "full"),
    "kernels": ("auto", "triton", "hip"),
    "blas": ("auto", "hipblaslt", "rocblas", "none"),
    "conv": ("auto", "miopen", "templates"),
    "mode": tuple(MODES),
}

OFF_WORDS = ("off", "false", "no", "n", "0", "none", "null", "nil", "never", "disable", "disabled")
_SWITCHED_OFF = {"tune": "off", "blas": "none"}  # the choice that each of those words stands for
_TUNING_WORDS = ("autotune", "auto_tune", "autotuning", "tuning")
_OWN_GPU = ("auto", "native")
_NO_LIMIT = ("inf", "infinity", "unlimited")


@dataclass(frozen=True)
class Options:
    """docs/guide/options.md describes each."""

    arch: Target | None = None
    tune: str = "quick"
    memory_budget: int | None = None
    time_budget: float | None = None
    kernels: str = "auto"
    blas: str = "auto"
    conv: str = "auto"
    mode: str = "default"
    inductor: Mapping[str, Any] = field(default_factory=dict)

    @property
    def library_allowed(self) -> bool:
        """Whether the vendor's GEMM may be chosen where our template could serve."""
        return self.kernels != "triton" and self.blas != "none"


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    """Validate what `torch.compile` was given, and fill the gaps from the environment."""
    if not isinstance(options or {}, Mapping):
        raise InvalidValue(f"options must be a dict such as {{'tune': 'full'}}, not {options!r}")
    given = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    if mode is not None:
        given.setdefault("mode", mode)

    from_environment = {
        name: _parse(name, text, source=ENV_PREFIX + name.upper())
        for name in _PARSERS
        if given.get(name) is None and (text := unquoted(os.getenv(ENV_PREFIX + name.upper(), "")))
    }
    explicit = {
        name: _parse(name, value, source=name)
        for name, value in given.items()
        if name in _PARSERS and value is not None
    }
    values = _with_implied_tune(from_environment) | _with_implied_tune(explicit)
    others = {name: value for name, value in given.items() if name not in _PARSERS}
    return Options(**values, inductor=_inductor_options(others))


def is_valid(name: str, value: Any) -> bool:
    """Whether one of our own options accepts a value."""
    try:
        _PARSERS[name](value)
    except (InvalidValue, UnknownArch):
        return False
    return True


def _with_implied_tune(values: dict[str, Any]) -> dict[str, Any]:
    implied = MODES[values.get("mode", "default")]
    return values if implied == Options.tune else {"tune": implied, **values}


def _parse(name: str, value: Any, source: str) -> Any:
    try:
        return _PARSERS[name](value)
    except InvalidValue as error:
        raise InvalidValue(f"invalid {source} {value!r}: {error}") from None
    except UnknownArch as error:
        if source == name:
            raise
        raise UnknownArch(f"{source}: {error}") from None


def _word(value: Any) -> str:
    return unquoted(str(value)).lower()


def _choice(name: str, value: Any) -> str:
    word, valid = _word(value), CHOICES[name]
    if word in valid:
        return word
    if word in OFF_WORDS and name in _SWITCHED_OFF:
        return _SWITCHED_OFF[name]
    raise InvalidValue(f"{hint(word, valid)}The choices are {', '.join(valid)}.")


def parse_arch(value: Any) -> Target | None:
    """Return None for a word that stands for the tensors' own GPU."""
    return None if _word(value) in _OWN_GPU else find_target(value)


def _budget(parse: Callable[[Any], float], value: Any) -> float | None:
    return None if _word(value) in _NO_LIMIT else parse(value)


_PARSERS: Mapping[str, Callable[[Any], Any]] = {
    "arch": parse_arch,
    "memory_budget": partial(_budget, parse_size),
    "time_budget": partial(_budget, parse_seconds),
    **{name: partial(_choice, name) for name in CHOICES},
}


def _inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return options
    from inductor_rocm.compat import settings  # imports torch, which our own options do not need

    known = settings.inductor_option_names()
    for name, value in options.items():
        if name not in known:
            # "autotune" is nearest to Inductor's max_autotune, which keeps to no budget.
            meant = "tune" if name.lower() in _TUNING_WORDS else name
            raise UnknownOption(
                f"unknown option {name!r}: {hint(meant, [*_PARSERS, *known])}Ours are "
                f"{', '.join(_PARSERS)}; `torch._inductor.list_options()` gives Inductor's."
            )
        if expected := settings.wrong_type(name, value):
            raise InvalidValue(f"invalid {name} {value!r}: Inductor expects {expected}.")
    return options
