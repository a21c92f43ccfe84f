"""Marks for the tests that not every system can run."""

import contextlib
import os
import tempfile

import pytest


def _can_link() -> bool:
    """Windows needs a privilege for that, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        os.symlink(__file__, link := os.path.join(folder, "link"))
        return os.path.islink(link)
    return False


needs_symlinks = pytest.mark.skipif(not _can_link(), reason="no symbolic link can be made")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="is about what only POSIX has")
