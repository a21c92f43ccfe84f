"""The `inductor-rocm` command. Exit status: 0 fine, 1 failed, 2 misused."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from inductor_rocm.cli import cache, configs, demo, doctor, explain, selftest, tune
from inductor_rocm.compat import seams
from inductor_rocm.errors import unwrapped

# Each has `register(commands)`, which adds its parser with a `run` default. None imports torch
# before it runs.
_COMMANDS = (demo, explain, configs, tune, cache, doctor, selftest)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="inductor-rocm", description="A torch.compile backend for AMD GPUs."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may be in any encoding
    try:
        with seams.named():
            status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("inductor-rocm: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `inductor-rocm ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if (ours := unwrapped(error)) is None:
            raise
        print(f"inductor-rocm: {ours}", file=sys.stderr)
        return 2 if isinstance(ours, ValueError) else 1
    return status
