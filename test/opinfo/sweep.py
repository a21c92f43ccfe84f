"""Try cases on routes in worker processes, and keep the outcomes in a journal."""

import collections
import dataclasses
import gc
import json
import os

import torch

from opinfo import trial
from opinfo.cases import Case
from opinfo.workers import Lost, run_jobs

_GRAPH_SAMPLES = 3  # in one graph, which saves most of the cost of two compiles


class Journal:
    """A line of JSON for each route and case. A later line replaces an earlier one."""

    def __init__(self, path):
        self._path = path
        self.records = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            try:
                record = json.loads(line)
            except ValueError:  # the run was killed as it wrote this
                continue
            self.records[record["route"], record["case"]] = record

    def add(self, record):
        self.records[record["route"], record["case"]] = record
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(record))


@dataclasses.dataclass(frozen=True)
class _Job:
    route: str
    case: Case
    seed: int
    positions: range  # in the case's seeded order of samples


def sweep(pairs, *, seed, samples, workers, timeout):
    """Yield a record for each route and case. The samples of a graph that fails are tried alone."""
    jobs = collections.deque(
        _Job(route, case, seed, range(samples)[start : start + _GRAPH_SAMPLES])
        for route, case in pairs
        for start in range(0, samples, _GRAPH_SAMPLES)
    )
    waiting = collections.Counter((job.route, job.case) for job in jobs)
    outcomes, seconds = collections.defaultdict(dict), collections.Counter()
    on_gpu = any(case.device != "cpu" for _, case in pairs)
    if not on_gpu:
        _warm_up({route for route, _ in pairs})
    method = "spawn" if on_gpu else "fork"
    for job, result in run_jobs(_run, jobs, workers=workers, timeout=timeout, start_method=method):
        key = job.route, job.case
        if isinstance(result, Lost):
            status = trial.TIMED_OUT if result.timed_out else trial.CRASHED
            result = dict.fromkeys(job.positions, trial.Outcome(status, result.reason)), 0
        found, spent = result
        seconds[key] += spent
        waiting[key] -= 1
        for position, outcome in found.items():
            if len(job.positions) > 1 and outcome.status not in (trial.PASSED, trial.WRONG):
                jobs.appendleft(dataclasses.replace(job, positions=range(position, position + 1)))
                waiting[key] += 1
            else:
                outcomes[key][position] = dataclasses.asdict(outcome)
        if not waiting[key]:
            yield {
                "route": job.route,
                "case": str(job.case),
                "seed": seed,
                "samples": samples,
                "cpu_seconds": round(seconds[key], 2),
                "outcomes": [outcome for _, outcome in sorted(outcomes.pop(key, {}).items())],
            }


def _warm_up(routes):
    """Do once what each forked worker would have to, and spare them collecting those objects."""
    case = Case("add", "float32", "cpu")
    for route in routes:
        trial.attempt(route, case, case.samples(seed=0)[:1])
    gc.freeze()


def _run(job):
    start = sum(os.times()[:4])
    samples = job.case.samples(job.seed)[job.positions.start : job.positions.stop]
    outcomes = trial.attempt(job.route, job.case, samples) if samples else []
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel's fault spoils the context, and must end this worker
    return dict(zip(job.positions, outcomes, strict=False)), sum(os.times()[:4]) - start
