"""File operations that stay safe when processes race, or are killed halfway."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PARTIAL_NAME = r"\.inductor-rocm-[0-9a-f]{16}\.partial"  # of a file that is still being written

_POLL_SECONDS = 0.005
_CHUNK_BYTES = 2**16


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


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace a file so that readers see all of the old content or all of the new.

    Only a `durable` write is sure to outlast a power cut too.
    """
    # Not `tempfile`: its files are private, and an image is often built as one user and run as
    # another.
    partial = path.with_name(f".inductor-rocm-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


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
            lock = filelock.FileLock(path)
            stack.enter_context(lock.acquire(max(timeout, 0), poll_interval=_POLL_SECONDS))
        except filelock.Timeout:
            may_proceed = False
        except (OSError, NotImplementedError):
            pass
        yield may_proceed
