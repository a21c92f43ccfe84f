"""File operations that stay safe when processes race, or are killed halfway."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

PARTIAL_NAME = r"\.inductor-rocm-[0-9a-f]{16}\.partial"  # of a file that is still being written

_POLL_SECONDS = 0.005
_CHUNK_BYTES = 2**16
_MOST_LINKS = 40  # as Linux has it


def read_at_most(path: str | Path, limit: int) -> bytes:
    """Read a file, but stop soon after `limit` bytes. A pipe in its place does not block us."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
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
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def _copy_access(source: Path, copy: Path) -> None:
    status = source.stat()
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


class Destination:
    """A file that the user names for a command's output.

    Links are followed, as `>` follows them. The methods may raise an OSError.
    """

    def __init__(self, name: str) -> None:
        self.name = os.path.expanduser(name)

    @property
    def path(self) -> Path:
        return Path(os.path.realpath(self.name))

    def descriptor(self) -> int | None:
        """The open file that the name stands for, as `-` and /dev/stdout stand for 1."""
        if self.name == "-":
            return 1
        name = self.name
        for _ in range(_MOST_LINKS):
            folder = os.path.realpath(os.path.dirname(name))
            place = os.path.join(folder, os.path.basename(name))
            if found := re.fullmatch(
                rf"/proc/(?:self|{os.getpid()})(?:/task/\d+)?/fd/(\d+)", place
            ):
                return int(found[1])
            if not os.path.islink(place):
                break
            name = os.path.join(folder, os.readlink(place))
        return None

    def is_special(self) -> bool:
        """Whether it is a directory, a pipe, a device or an open file, which is never replaced."""
        if self.descriptor() is not None or self.name.endswith("/"):
            return True
        status = self._status()
        return status is not None and not stat.S_ISREG(status.st_mode)

    def has_content(self) -> bool:
        status = self._status()
        return status is not None and status.st_size > 0

    def write(self, content: bytes) -> None:
        """Write all or nothing, and let no one read it who could not read what it replaces."""
        exists = self._status() is not None
        if exists and not os.access(self.path, os.W_OK):  # renaming would not mind
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        write_atomically(self.path, content, durable=True, like=self.path if exists else None)

    def _status(self) -> os.stat_result | None:
        try:
            return self.path.stat()
        except FileNotFoundError:
            return None
