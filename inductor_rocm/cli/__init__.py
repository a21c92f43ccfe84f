"""The `inductor-rocm` command. Exit status: 0 fine, 1 failed, 2 misused."""

from __future__ import annotations

import argparse
import errno
import signal
import sys
from collections.abc import Sequence

from inductor_rocm import __version__
from inductor_rocm.cli import (
    cache,
    compare,
    configs,
    demo,
    doctor,
    explain,
    selftest,
    streams,
    tune,
)
from inductor_rocm.compat import private_api
from inductor_rocm.errors import causes, unwrapped
from inductor_rocm.support.environment import redacted

# Each has `register(commands)`, which adds its parser with a `run` default. None imports torch
# before it runs.
_COMMANDS = (demo, explain, compare, configs, tune, cache, doctor, selftest)
# Any other OSError in these may be the model's own, and then its traceback is what helps.
_RUN_MODELS = (explain.run, tune.run)
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENOMEM)
_OUT_OF_MEMORY = "out of memory. Give the command more, or a smaller input."


def main(argv: Sequence[str] | None = None) -> int:
    with streams.forgiving_stderr():
        status, message = _run(argv)
        if message:  # by now a command that ran out of memory has let go of it
            print(f"inductor-rocm: {redacted(message)}", file=sys.stderr)
    return status


def _run(argv: Sequence[str] | None) -> tuple[int, str]:
    parser = argparse.ArgumentParser(
        prog="inductor-rocm", description="A torch.compile backend for AMD GPUs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = argparse.Namespace(run=None)
    try:
        with streams.checked_stdout():
            args = parser.parse_args(argv)
            with private_api.named():
                return args.run(args), ""
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "interrupted."
    except MemoryError:
        return 1, _OUT_OF_MEMORY
    except Exception as error:
        if ours := unwrapped(error):
            return 2 if isinstance(ours, ValueError) else 1, str(ours)
        for cause in causes(error):
            if isinstance(cause, MemoryError):
                return 1, _OUT_OF_MEMORY
            if isinstance(cause, OSError) and cause.errno in _SHORTAGES:
                return 1, _describe(cause)
        if isinstance(error, OSError) and args.run not in _RUN_MODELS:
            return 1, _describe(error)
        raise


def _describe(error: OSError) -> str:
    place = "" if error.filename is None else f"{error.filename}: "
    return f"{place}{error.strerror or error}."
