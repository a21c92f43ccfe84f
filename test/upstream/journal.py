"""The outcomes of one route, a line for each. A later line for a test replaces an earlier one."""

import json
from typing import NamedTuple


class Result(NamedTuple):
    outcome: str  # "passed", "failed" or "skipped"
    detail: str


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {test: Result(*result) for test, *result in map(json.loads, lines)}


def note(path, test, outcome, detail):
    with open(path, "a") as file:
        print(json.dumps([test, outcome, detail]), file=file)
