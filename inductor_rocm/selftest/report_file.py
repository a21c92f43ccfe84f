"""The file that a selftest's report is kept in."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from inductor_rocm.cache.files import write_atomically
from inductor_rocm.errors import InvalidValue
from inductor_rocm.selftest.report import Report


class ReportFile:
    """It is written whole and to the disk each time, since a GPU's fault can freeze the machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fault = ""  # why the last `update` failed
        is_special = os.path.exists(path) and not os.path.isfile(path) and str(path) != os.devnull
        if is_special or str(path) in ("-", "/dev/stdout", "/dev/stderr"):
            raise InvalidValue(f"invalid --report {path}: name a file. --json prints the report.")

    def create(self, report: Report) -> None:
        self.update(report)
        if self.fault:
            raise InvalidValue(self.fault)

    def update(self, report: Report) -> None:
        """A disk that fills up must not cost the results."""
        try:
            self._write(f"{report.to_json()}\n".encode())
            self.fault = ""
        except OSError as error:
            self.fault = (
                f"cannot write {self.path}: {error.strerror}. Name another file with --report."
            )

    def _write(self, content: bytes) -> None:
        if (real := os.path.realpath(self.path)) == os.devnull:
            return
        if os.path.exists(real) and not os.access(real, os.W_OK):  # renaming would not mind
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        write_atomically(Path(real), content, durable=True)
