"""Sizes and lengths of time, as people type them."""

from __future__ import annotations

import datetime
import numbers
import re
from typing import Any, cast

from inductor_rocm.errors import InvalidValue, hint

_QUANTITY = re.compile(r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*([A-Za-z]*|%)")
_MOST = 1e30  # over any real size or time, and far from overflow

_SIZE_UNITS = {
    "B": 1,
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", start=1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", start=1)},
}
_BYTES = {
    **{name.lower(): factor for name, factor in _SIZE_UNITS.items()},
    **dict.fromkeys(("byte", "bytes"), 1),
    # Docker and Slurm mean GiB by "G", and Kubernetes by "Gi".
    **{f"{p}{i}": 1024**power for power, p in enumerate("kmgt", start=1) for i in ("", "i")},
}
_LEAST_BARE_BYTES = 1024  # whoever gives less without a unit means a share, MiB or GiB

_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 1e-3),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w wk week weeks", 7 * 86400),
    )
    for name in names.split()
}


def unquoted(text: str) -> str:
    """Drop the spaces and quotes that `docker --env-file` and Windows's `set` leave in a value."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] + text[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019")
    return text[1:-1].strip() if is_quoted else text


def parse_size(value: Any) -> int:
    """Return the bytes in 536870912, "512MiB", "0.5 GB" or "2G"."""
    how = "give a number of bytes, or a size such as '512MiB'."
    number, unit = _split(value, how)
    if unit == "%" or (not unit and 0 < number <= 1):
        raise InvalidValue(f"a share of the memory is not accepted: {how}")
    if not unit and 0 < number < _LEAST_BARE_BYTES:
        raise InvalidValue(
            f"without a unit that is {number:g} bytes. Add one, as in '{number:g}MiB' or "
            f"'{number:g}GiB'."
        )
    if unit and unit.lower() not in _BYTES:
        alike = [name for name in _SIZE_UNITS if name[0] == unit[0].upper()]
        raise InvalidValue(
            f"unknown unit: {hint(unit, alike)}The units are {', '.join(_SIZE_UNITS)}."
        )
    size = number * _BYTES.get(unit.lower(), 1)
    if 0 < size < 1:
        raise InvalidValue(how)
    return int(size)


def parse_seconds(value: Any, *, needs_unit: bool = False) -> float:
    """Return the seconds in 90, "90s", "1.5 min" or a timedelta."""
    how = "give a number of seconds, 0 or more, or a time such as '2min'."
    if needs_unit:
        how = "give minutes, hours, days or weeks, as in 90m, 12h, 30d or 8w."
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    number, unit = _split(value, how)
    # "6M" is as likely to be months as minutes.
    if unit == "M" or (unit.lower() not in _SECONDS and (unit or needs_unit)):
        raise InvalidValue(how)
    return number * _SECONDS.get(unit.lower(), 1)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def _split(value: Any, how: str) -> tuple[float, str]:
    """Return a finite number that is not negative, and its unit if it has one."""
    if isinstance(value, str) and (found := _QUANTITY.fullmatch(unquoted(value))):
        number, unit = float(found[1]), found[2]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number, unit = cast(float, value), ""
    else:
        raise InvalidValue(how)
    if not 0 <= number < _MOST:  # as NaN is not
        raise InvalidValue(how)
    return float(number), unit
