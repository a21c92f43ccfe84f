"""Whether the switch is on, and with which options, as the environment hands that to a process."""

from __future__ import annotations

import datetime
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any

from inductor_rocm.errors import InvalidValue
from inductor_rocm.options import ENV_PREFIX, OFF_WORDS
from inductor_rocm.support.quantities import unquoted

ENABLE = f"{ENV_PREFIX}ENABLE"
OPTIONS = f"{ENV_PREFIX}ENABLE_OPTIONS"  # those that `enable` was given, as JSON
VARIABLES = (ENABLE, OPTIONS)

_ON_WORDS = ("1", "on", "true", "yes", "y", "enable", "enabled")

Setting = Mapping[str, Any] | None  # the options, or None for off


def is_off(value: str) -> bool:
    return unquoted(value).lower() in ("", *OFF_WORDS)


def from_environment() -> Setting:
    value = os.environ.get(ENABLE, "")
    if is_off(value):
        return None
    if unquoted(value).lower() not in _ON_WORDS:
        raise InvalidValue(
            f"invalid {ENABLE} {value!r}: give 1 or 0. Each option has a variable of its own, "
            f"such as {ENV_PREFIX}ARCH."
        )
    try:
        options = json.loads(os.environ.get(OPTIONS) or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InvalidValue(f"invalid {OPTIONS}: only `inductor_rocm.enable` sets it. Unset it.")
    return options


def as_variables(setting: Setting) -> dict[str, str | None]:
    """None stands for a variable that is not set."""
    if setting is None:
        return dict.fromkeys(VARIABLES)
    for name, value in setting.items():
        try:
            json.dumps(value, default=_as_number)
        except TypeError:
            raise InvalidValue(
                f"enable cannot hand {name}, a {type(value).__name__}, to child processes. Set it "
                "in `torch._inductor.config` instead."
            ) from None
    return {ENABLE: "1", OPTIONS: json.dumps(setting, default=_as_number) if setting else None}


def _as_number(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Real):  # NumPy's, say
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError
