"""The backend's options: from `torch.compile` and the environment to one validated value."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inductor_rocm.errors import (
    InvalidValue,
    UnknownArch,
    UnknownOption,
    suggest,
)
from inductor_rocm.heuristics.targets import Target, find_target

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

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]*)")
_UNITS = {
    "B": 1,
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", start=1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", start=1)},
}


@dataclass(frozen=True)
class Options:
    """docs/options.md describes each."""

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
        if given.get(name) is None and (text := os.environ.get(ENV_PREFIX + name.upper()))
    }
    explicit = {
        name: _parse(name, value, source=name)
        for name, value in given.items()
        if name in _PARSERS and value is not None
    }
    values = _with_implied_tune(from_environment) | _with_implied_tune(explicit)
    others = {name: value for name, value in given.items() if name not in _PARSERS}
    return Options(**values, inductor=_inductor_options(others))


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


def _choice(valid: tuple[str, ...], value: Any) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in valid:
        raise InvalidValue(f"{suggest(value, valid)} The choices are {', '.join(valid)}.")
    return word


def parse_size(value: Any) -> int:
    """Return the bytes in 536870912, "512MiB" or "0.5 GB"."""
    how = "give a number of bytes, or a size such as '512MiB'."
    if not isinstance(value, str):
        return int(_amount(value, how))
    if not (size := _SIZE.fullmatch(value.strip().lower())):
        raise InvalidValue(how)
    number, unit = size[1], size[2] or "b"
    for name, factor in _UNITS.items():
        if name.lower() == unit:
            return int(_amount(float(number) * factor, how))
    raise InvalidValue(f"unknown unit, {suggest(unit, _UNITS)} The units are {', '.join(_UNITS)}.")


def _seconds(value: Any) -> float:
    how = "give a number of seconds, 0 or more."
    if isinstance(value, str):
        try:
            value = float(value.strip().removesuffix("s"))
        except ValueError:
            raise InvalidValue(how) from None
    return float(_amount(value, how))


def _amount(value: Any, how: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidValue(how)
    return value


_PARSERS: Mapping[str, Callable[[Any], Any]] = {
    "arch": find_target,
    "memory_budget": parse_size,
    "time_budget": _seconds,
    **{name: partial(_choice, valid) for name, valid in CHOICES.items()},
}


def _inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return options
    from inductor_rocm.compat import settings  # imports torch, which our own options do not need

    known = settings.inductor_option_names()
    for name, value in options.items():
        if name not in known:
            raise UnknownOption(
                f"unknown option {name!r}: {suggest(name, [*_PARSERS, *known])} Ours are "
                f"{', '.join(_PARSERS)}; `torch._inductor.list_options()` gives Inductor's."
            )
        if expected := settings.wrong_type(name, value):
            raise InvalidValue(f"invalid {name} {value!r}: Inductor expects {expected}.")
    return options
