"""File operations that stay safe when processes race, or are killed halfway."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

PARTIAL_NAME = r"\.inductor-rocm-[0-9a-f]{16}\.partial"  # of a file that is still being written

_POLL_SECONDS = 0.005
_CHUNK_BYTES = 2**16
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_IN_USE_SECONDS = 2 if sys.platform == "win32" else 0

T = TypeVar("T")


def patiently(action: Callable[..., T], *arguments: object) -> T:
    """Windows refuses to replace or delete an open file, and to open one that is being replaced."""
    give_up = time.monotonic() + _IN_USE_SECONDS
    while time.monotonic() < give_up:
        with contextlib.suppress(PermissionError):
            return action(*arguments)
        time.sleep(_POLL_SECONDS)
    return action(*arguments)


def read_at_most(path: str | Path, limit: int) -> bytes:
    """Read a file, but stop soon after `limit` bytes. A pipe in its place does not block us."""
    descriptor = patiently(os.open, path, _READING)
    try:
        content = b""
        while len(content) <= limit and (chunk := os.read(descriptor, _CHUNK_BYTES)):
            content += chunk
        return content
    finally:
        os.close(descriptor)


def write_atomically(
    path: Path, content: bytes, *, durable: bool = False, like: Path | None = None
) -> None:
    """Replace a file so that readers see all of the old content or all of the new.

    Only a `durable` write is sure to outlast a power cut too. The new file has the owner and the
    permissions of `like`.
    """
    # Not `tempfile`: its files are private, and an image is often built as one user and run as
    # another.
    partial = path.with_name(f".inductor-rocm-{os.urandom(8).hex()}.partial")
    try:
        mode = 0o600 if like else 0o666
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if like:
                _copy_access(like, partial)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        patiently(os.replace, partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def _copy_access(source: Path, copy: Path) -> None:
    status = source.stat()
    if sys.platform != "win32":
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(copy, *owner)
    with contextlib.suppress(OSError):  # some disks have no permissions, and then it stays private
        shutil.copystat(source, copy)  # with its access control list
        if copy.stat().st_gid != status.st_gid:
            copy.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def is_lock(path: Path) -> bool:
    """Whether `path` is free for a lock. Locking empties a file, also one that a link leads to."""
    try:
        status = path.lstat()
    except OSError:
        return True
    return stat.S_ISREG(status.st_mode) and (status.st_nlink == 1 or not status.st_size)


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """Hold a lock, which dies with its process. Yield False if another holder outlasts `timeout`.

    Where the disk allows no lock, yield True: callers are better off racing than stuck.
    """
    import filelock  # takes a tenth of a second, which commands that only read are spared

    with contextlib.ExitStack() as stack:
        may_proceed = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_lock(path):
                lock = filelock.FileLock(path)
                stack.enter_context(lock.acquire(max(timeout, 0), poll_interval=_POLL_SECONDS))
        except filelock.Timeout:
            may_proceed = False
        except (OSError, NotImplementedError):
            pass
        yield may_proceed
