"""Text for a program that writes its files in the locale's encoding, as on Windows."""

from __future__ import annotations

import locale


def writable(text: str) -> str:
    """Spell out, with a backslash, each letter that the encoding lacks."""
    encoding = locale.getpreferredencoding(False)
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)
