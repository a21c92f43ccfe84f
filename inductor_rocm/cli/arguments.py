"""Readers for the arguments that several commands share. Each takes the usual spellings."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any

from inductor_rocm.errors import InvalidValue
from inductor_rocm.options import CHOICES
from inductor_rocm.support.quantities import parse_seconds, unquoted

_DTYPES = {
    "float16": "fp16",
    "half": "fp16",
    "f16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float": "fp32",
    "f32": "fp32",
    "float8": "fp8",
    "i8": "int8",
}
_TIMES = re.compile(r"[x*\u00d7]")
_SIZE = re.compile(r"0*[1-9][0-9]{0,11}|[1-9][0-9]{0,2}(,[0-9]{3}){1,3}")


def word(text: str) -> str:
    """Read "Cut_Short" as "cut-short"."""
    return re.sub(r"[\s_]+", "-", unquoted(text).lower())


def dtype(text: str) -> str:
    """Read "FP16" and "torch.float16" as "fp16"."""
    name = unquoted(text).lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def age(text: str) -> float:
    """Return the seconds in "30d" or "2 weeks"."""
    try:
        return parse_seconds(text, needs_unit=True)
    except InvalidValue as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age: {error}") from None


def count(text: str) -> int:
    """Read "4096", "4,096" or "4k"."""
    number = unquoted(text).lower().replace("_", "")
    if not _SIZE.fullmatch(digits := number.removesuffix("k").strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, such as 4096")
    return int(digits.replace(",", "")) * (1024 if number.endswith("k") else 1)


def sizes(text: str) -> list[int]:
    """Read "8x4096x512", "8 x 4,096 x 512" or "(8, 4096, 512)". Anything else gives no sizes."""
    text = unquoted(text).lower().strip("()[]")
    has_times = bool(_TIMES.search(text))
    words = [each.strip() for each in (_TIMES.split(text) if has_times else text.split(","))]
    if not has_times and any(each.startswith("0") for each in words):  # the commas of "4,096,512"
        return []
    return (
        [int(each.replace(",", "")) for each in words] if all(map(_SIZE.fullmatch, words)) else []
    )


def add_option_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--option",
        action="append",
        default=[],
        type=_name_and_value,
        metavar="NAME=VALUE",
        help="a backend or Inductor option; may be repeated",
    )


def _name_and_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if name.strip() in CHOICES:  # to these, None is a word
        return name.strip(), value
    try:
        return name.strip(), ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name.strip(), value
