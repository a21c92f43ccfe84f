"""A file that the user names for a command's output."""

from __future__ import annotations

import errno
import os
import re
import stat
from pathlib import Path

from inductor_rocm.cache.files import write_atomically

_MOST_LINKS = 40  # as Linux has it


class Destination:
    """Links are followed, as `>` follows them. The methods may raise an OSError."""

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
        if self.descriptor() is not None or self.name.endswith(("/", os.sep)):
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
