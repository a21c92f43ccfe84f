"""A layout as source text. Triton and C++ differ only in how they divide."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from inductor_rocm.ops.gemm.packed.layouts import Layout

Terms = list[tuple[str, int]]  # each is some text and its factor


class Address(NamedTuple):
    """A count of bits, in two parts so that it fits 32 bits where a count of bytes does."""

    words: str
    bits: str  # may be more than a word's worth
    has_bits: bool  # whether they vary


def digits(layout: Layout, index: str, divide: str) -> Terms:
    def text(below: int, size: int | None) -> str:
        quotient = index if below == 1 else f"{index} {divide} {below}"
        return f"{quotient} % {size}" if size else quotient

    return [(text(below, size), stride) for below, size, stride in layout]


def total(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    products = [text if factor == 1 else f"{text} * {factor}" for text, factor in terms if factor]
    return " + ".join(products + [str(offset)] * (bool(offset) or not products))


def in_words(terms: Terms, offset: int, word_bits: int) -> Address:
    words = total(((text, factor // word_bits) for text, factor in terms), offset // word_bits)
    rest = [(text, factor % word_bits) for text, factor in terms]
    return Address(words, total(rest, offset % word_bits), any(factor for _, factor in rest))
