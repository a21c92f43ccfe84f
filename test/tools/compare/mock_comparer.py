"""Stands in for compare's worker. Its argument says what becomes of each run."""

import json
import os
import sys
import time

from inductor_rocm.runtime.processes import replying

with replying() as reply:
    request = json.loads(sys.stdin.readline())
    fates = json.loads(sys.argv[1])
    fate = fates.get(request["reference_device"] or request["compiler"], {})
    if "unloadable" in fates:
        reply(fates["unloadable"])
    else:
        is_dict = isinstance(fate, dict)
        loaded = {"fingerprint": [1.0], "has_dropout": False}
        reply(loaded | (fate.pop("loaded", {}) if is_dict else {}))
        if fate == "aborts":
            print("rocBLAS error: no kernels for this chip", file=sys.stderr, flush=True)
            os.abort()
        if fate == "hangs":
            time.sleep(60)
        figures = {"seconds": 2e-3, "first_call_seconds": 1, "peak_bytes": 2**30, "error": 1e-3}
        reply(figures | fate)
