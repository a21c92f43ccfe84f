"""Start helper processes that import what this one does."""

from __future__ import annotations

import os
import sys


def python_environment() -> dict[str, str]:
    """The environment for a child interpreter, with this one's import path."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
