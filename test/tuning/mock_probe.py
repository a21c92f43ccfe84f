"""Stands in for the probe's process. Its arguments are a log and the planted faults."""

import json
import os
import resource
import signal
import sys
import time

log, faults, request = sys.argv[1], json.loads(sys.argv[2]), json.loads(input())
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open(log, "a") as file:
    print(json.dumps(request), file=file)


def suffer(fault):
    if fault == "aborts":
        os.write(2, b"rocBLAS error: Cannot read TensileLibrary.dat\n List of available files:\n")
        os.abort()
    if fault == "hangs":
        time.sleep(600)
    if fault == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return fault


print("a greeting from some import")
free = 2**20 if suffer(faults.get("start")) == "crowded" else 2**33
print(json.dumps({"free": free}), flush=True)
for route in request["routes"]:
    print(json.dumps({"fault": suffer(faults.get(route, ""))}), flush=True)
