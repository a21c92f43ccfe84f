"""A process that builds kernels into the disk caches, so that a compiler crash costs only it.

It reads one JSON request a line and writes one JSON reply a line.
"""

from __future__ import annotations

import json
import os
import resource
import select
import sys
from typing import Any

from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.compat import triton_build

IDLE_SECONDS = 60


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The compiler prints to standard output too, so replies get a descriptor of their own.
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        triton_build.warm_up()
        print(json.dumps({"ready": True}), file=replies)
        while select.select([sys.stdin], [], [], IDLE_SECONDS)[0] and (
            line := sys.stdin.readline()
        ):
            request = json.loads(line)
            os.environ["TRITON_CACHE_DIR"] = request["cache"]
            try:
                reply: dict[str, object] = vars(_build(request))
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
                reply["transient"] = isinstance(error, OSError | MemoryError)  # a full disk, say
            print(json.dumps(reply), file=replies)


def _build(request: dict[str, Any]) -> triton_build.Resources:
    if "hip" in request:
        return HipSpec.from_text(request["hip"]).resources()
    return triton_build.resources(triton_build.build(triton_build.KernelSpec(**request["triton"])))


if __name__ == "__main__":
    serve()
