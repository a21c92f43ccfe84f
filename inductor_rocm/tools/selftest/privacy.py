"""Take whatever is personal out of a report, wherever in its text that turns up."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from inductor_rocm.support.environment import redacted
from inductor_rocm.tools.doctor.host import is_plain

# These hold our own words or the hardware's, which a host called "gfx1100" must not spoil.
_LITERAL_KEYS = frozenset({"check", "status", "trap", "severity", "arch", "archs", "sources"})
_LEAST_SECRET_LENGTH = 6
_NAME_VARIABLES = ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME", "USERNAME", "USERDOMAIN")
# As a name or a variable's value, these say nothing of anyone. Paths have their own rule.
_HARMLESS = re.compile(
    r"v?\d+(\.\d+)+([+-][\w.]+)?|gfx[\w;,:+-]+|/.*|root|(py)?torch|triton|inductor([_-]rocm)?"
    r"|amd(gpu)?|rocm|hip|nvidia|cuda|gpu|hipblaslt|rocblas|x86_64|aarch64"
    r"|dev|user|linux|ubuntu|debian|fedora|",
    re.IGNORECASE,
)

_SYSTEM_PATH = re.compile(
    r"(/dev/(kfd|dri|dxg|null)|/sys|(/usr)?/(s?bin|lib\d*|include)|/usr/local/s?bin"
    r"|(/opt/rocm|/usr/local/cuda)(-[\d.]+)?)(/|$)"
)
_CODE_PATH = re.compile(r".*/(?:(?:site|dist)-packages/|(?=inductor_rocm/[\w/]+\.py))(.*)")
_LIBRARY_FILE = re.compile(r"lib[\w+-]+\.so[\d.]*|[\w-]+\.dll|Tensile\w+\.\w+")
_ENDINGS = r"\s'\"`:,;()\[\]<>"  # of a path inside a message
_PATH = re.compile(
    r"(?:(?<![\w/.<>])|(?<=-[IL]))(?:~\w*|\.\.?)?/(?!/pytorch\.org/)"
    rf"[^{_ENDINGS}]*[^{_ENDINGS}.]"
)
# On a drive or a share. A folder's name may have spaces, and `repr` doubles the backslashes.
_WINDOWS_PATH = re.compile(
    r"(?:(?:(?<!\w)|(?<=-[IL]))[A-Za-z]:|(?<![\w\\])\\\\+(?:\?\\+[A-Za-z]:|[\w.$-]+))"
    rf"(?P<rest>(?:[\\/]+[^\\/:\"<>|?*\n]+(?=[\\/]))*[\\/]+[^{_ENDINGS}]*)"
)
_PATTERNS = {
    "<url>": r"\b\w+://(?!pytorch\.org/)[^\s'\"]+",
    "<address>": r"[\w.+-]+@[\w-]+(\.[\w-]+)+"
    r"|\b([0-9a-f]{2}:){5}[0-9a-f]{2}\b"
    r"|\b[0-9a-f]{4}((:[0-9a-f]{1,4}){7}|(:[0-9a-f]{1,4})*:(:[0-9a-f]{1,4})+)\b"
    r"|(?<![\w.+-])(\d{1,3}\.){3}\d{1,3}(?![\w+-]|\.\d)",
    "<id>": r"\b(GPU-|MIG-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(GPU|MIG)-[0-9a-f][0-9a-f-]*"
    r"|\b(serial([ _]?number)?|unique[ _]id|uuid)\b\W{1,3}\w*\d[\w-]*",
}


def scrubbed(value: Any) -> Any:
    """Return JSON data with no name, path, address, serial number or variable of this user's."""
    return _Scrubber().data(value)


class _Scrubber:
    def __init__(self) -> None:
        variables = {k: v for k, v in os.environ.items() if not is_plain(k, v)}
        # Where these have spaces or quotes in them, no pattern could tell where they end.
        folders = [os.path.expanduser("~"), sys.prefix, *sys.path]
        folders += [part for value in variables.values() for part in value.split(os.pathsep)]
        with contextlib.suppress(OSError):
            folders.append(os.getcwd())
        folders = [folder for folder in folders if re.match(r"/|[A-Za-z]:[\\/]", folder)]
        folders += [str(parent) for folder in folders for parent in PurePath(folder).parents]
        folders += [folder.replace("\\", other) for folder in folders for other in ("/", "\\\\")]
        self._folders = _any_of({f for f in folders if re.search(f"[{_ENDINGS}]", f[2:])})
        secrets = {value for value in variables.values() if len(value) >= _LEAST_SECRET_LENGTH}
        self._secrets, self._names = _any_word(secrets - _names()), _any_word(_names())

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k in _LITERAL_KEYS else self.data(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(self.data, value))
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        text = _WINDOWS_PATH.sub(_as_posix, re.sub(self._folders, _plain_folder, text))
        text = redacted(re.sub(self._secrets, "<variable>", text))
        for label, pattern in _PATTERNS.items():
            text = re.sub(pattern, label, text, flags=re.IGNORECASE)
        return re.sub(self._names, "<name>", _PATH.sub(_public_part, text))


def _plain_folder(match: re.Match[str]) -> str:
    return "/folder" if match[0].startswith("/") else "C:\\folder"


def _as_posix(match: re.Match[str]) -> str:
    """A path that the rules for Linux take whole, and never for one of the system's."""
    return "/drive" + re.sub(f"[{_ENDINGS}]", "_", re.sub(r"[\\/]+", "/", match["rest"]))


def _public_part(match: re.Match[str]) -> str:
    path = match[0]
    if code := _CODE_PATH.fullmatch(path):
        return code[1]
    if _SYSTEM_PATH.match(path) and ".." not in path:
        return path
    name = os.path.basename(path)
    return f"<path>/{name}" if _LIBRARY_FILE.fullmatch(name) else "<path>"


def _names() -> set[str]:
    host = platform.node()
    names = {host, host.partition(".")[0], os.path.basename(os.path.expanduser("~"))}
    names |= {os.environ.get(name, "") for name in _NAME_VARIABLES}
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            account = pwd.getpwuid(os.getuid())
            names |= {account.pw_name, account.pw_gecos.partition(",")[0]}
    return {spelling for name in names for spelling in (name, name.lower())}


def _any_word(texts: Iterable[str]) -> str:
    personal = {text for text in texts if not _HARMLESS.fullmatch(text)}
    return rf"(?<![A-Za-z0-9])(?:{_any_of(personal)})(?![A-Za-z0-9])"


def _any_of(texts: set[str]) -> str:
    """A pattern for the longest that matches. With none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
