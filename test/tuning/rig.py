"""Run the real tuner, with faults planted in it.

On a GPU only the faults are added. Without one, the emulator and the CPU stand in for the GPU and
its library, and a kernel's time is its count of instructions.
"""

import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import torch
from harness import DEVICE, ON_GPU
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_rocm import backend
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.hip import rank_hip_gemm
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.attention.task import AttentionTask
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.ops.gemm import task as gemm_task
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.options import parse_options
from inductor_rocm.runtime.devices import device_target
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.tuning import keys, tuner
from inductor_rocm.tuning.job import Job
from inductor_rocm.tuning.standalone import Candidate
from inductor_rocm.tuning.vendor import health, probe
from inductor_rocm.tuning.vendor import prober as probing

ROCM_VERSION = "7.2.0"
ARCH = None if ON_GPU else "gfx942"
TARGET = device_target(torch.device("cuda")) if ON_GPU else find_target(ARCH)
TORCH_DEVICE = torch.empty(0, device=DEVICE).device

TASKS = {GemmProblem: GemmTask, ConvProblem: ConvTask, AttentionProblem: AttentionTask}

# Each is a change to a candidate's source.
FAULTS = {
    "skips most of K": ("range(steps)", "range(0)"),
    "gives NaN": ("tl.zeros((BLOCK_M, BLOCK_N),", "tl.full((BLOCK_M, BLOCK_N), float('nan'),"),
    "misses one element": ("(idx_n < N)", "(idx_n < N) & (idx_m + idx_n < M + N - 2)"),
    "does not compile": ("tl.zeros", "tl.no_such_function"),
    "aborts": ("import triton\n", "import os; os.write(2, b'LLVM ERROR: planted'); os.abort()\n"),
    "hangs": ("import triton\n", "import time; time.sleep(600)\n"),
}


class PlantedProbe:
    """Puts `mock_probe.py` in the place of the probe's process."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._folder = monkeypatch, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "requests")
        self._log.touch()
        self.plant()

    def plant(self, **faults):
        """Give the fault of each route, or of `start`. This also forgets what was probed."""
        script = Path(__file__).with_name("mock_probe.py")
        command = [sys.executable, "-S", str(script), str(self._log), json.dumps(faults)]
        self._monkeypatch.setattr(probe, "COMMAND", command)
        self.forget()

    def forget(self):
        """Know only what a new process would."""
        self._monkeypatch.setattr(health, "_known", {})
        self._monkeypatch.setattr(probing, "_warned", set())

    @property
    def requests(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


class Rig:
    """The settings of the planted faults, and a record of what the tuner did."""

    def __init__(self, monkeypatch):
        self.faults = {}  # by a config's place in the ranking
        self.claimed_seconds = {}  # by place in the ranking, a library's name, "library" or "hip"
        self.claimed_by_problem = None  # or a function of a problem, and whether a library ran it
        self.free_bytes = 2**30
        self.failing_allocations = range(0)
        self.allocations = self.rounds = 0
        self.plans, self.built = [], []

        self.probe = PlantedProbe(monkeypatch)
        self.offers_hip = False
        self.runtime = PlantedRuntime(TORCH_DEVICE, TARGET)
        candidate, contest, load = GemmTask.candidate, Job._try_contest, Candidate.load

        def noted(job, plan):
            self.plans.append(plan)
            self.task = job._task.about(plan.problem)
            return contest(job, plan if ON_GPU else dataclasses.replace(plan, flush_bytes=0))

        def cache_key(task):  # attention is tuned while tracing, before ROCm is faked
            return dataclasses.replace(keys.cache_key(task), runtime=f"rocm {ROCM_VERSION}")

        def begin_under_rocm(prober, *args, begin=probing.Prober.begin):
            with self.runtime.lowering():
                return begin(prober, *args)

        monkeypatch.setattr(PlantedRuntime, "rig", self)
        monkeypatch.setattr(backend, "GpuRuntime" if ON_GPU else "EmulatedRuntime", PlantedRuntime)
        monkeypatch.setattr(Job, "_try_contest", noted)
        monkeypatch.setattr(GemmTask, "candidate", lambda *a: self._planted(candidate(*a), *a))
        monkeypatch.setattr(gemm_task, "rank_hip_gemm", self._rank_hip)
        if not ON_GPU:
            monkeypatch.setattr(PlantedRuntime, "of", lambda _: self.runtime)
            monkeypatch.setattr(Candidate, "load", lambda *args: CountedLaunch(load(*args)))
            monkeypatch.setattr(tuner, "cache_key", cache_key)
            monkeypatch.setattr(probing.Prober, "begin", begin_under_rocm)

    def _rank_hip(self, *args, **kwargs):
        return rank_hip_gemm(*args, **kwargs) if self.offers_hip else []

    def _planted(self, candidate, task, config, timed=None):
        if timed is None or type(config) is not GemmConfig:
            return candidate
        place = task.problem.ranked(TARGET).index(config)
        self.built.append(place)
        if place not in self.faults:
            return candidate
        old, new = FAULTS[self.faults[place]]
        assert old in candidate.spec.source
        spec = dataclasses.replace(
            candidate.spec, source=candidate.spec.source.replace(old, new, 1)
        )
        first, *rest = candidate.kernels
        return dataclasses.replace(
            candidate, kernels=(dataclasses.replace(first, spec=spec), *rest)
        )

    def tune(self, problem, upcoming=(), **options):
        task = task_of(problem, self.runtime, **options)
        self.tuner = tuner.Tuner(task.options, Store())
        with self.runtime.lowering():  # as in a compile
            return self.tuner.result(task, upcoming)

    def rivals(self, problem, **options):
        task = task_of(problem, self.runtime, **options)
        with self.runtime.lowering():
            return tuner.Tuner(task.options, Store()).rivals(task)

    def compile(self, model, **options):
        torch.compiler.reset()
        return torch.compile(model, backend="inductor_rocm", options={"arch": ARCH, **options})


def task_of(problem, runtime=None, **options):
    runtime = runtime or (GpuRuntime if ON_GPU else EmulatedRuntime)(TORCH_DEVICE, TARGET)
    return (TASKS | {PackedProblem: PackedTask})[type(problem)](
        problem, runtime, parse_options(options)
    )


class FailingAllocations(TorchDispatchMode):
    def __init__(self, rig):
        super().__init__()
        self.rig = rig

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(
            result.alias_info is None and "Tensor" in str(result.type)
            for result in op._schema.returns
        ):
            self.rig.allocations += 1
            if self.rig.allocations - 1 in self.rig.failing_allocations:
                raise torch.OutOfMemoryError(f"planted in {op}")
        return op(*args, **(kwargs or {}))


class PlantedRuntime(GpuRuntime if ON_GPU else EmulatedRuntime):
    has_clock = True
    rig = None

    def available_bytes(self, limit):
        limit = self.rig.free_bytes if limit is None else min(limit, self.rig.free_bytes)
        return super().available_bytes(limit) if ON_GPU else limit

    @contextlib.contextmanager
    def session(self):
        with super().session(), FailingAllocations(self.rig):
            yield

    def stopwatch(self, flush):
        return PlantedStopwatch(self.rig, super().stopwatch(flush) if ON_GPU else None)


class CountedLaunch:
    def __init__(self, launch):
        self.launch = launch

    def __call__(self):
        self.seconds = (
            sum(stats.wave_instructions if stats else 1e6 for stats in self.launch()) * 1e-9
        )


class PlantedStopwatch:
    def __init__(self, rig, real):
        self.rig, self.problem, self.real = rig, rig.task.problem, real
        self.ranked = rig.task.triton_configs()

    def round(self, launches):
        self.rig.rounds += 1
        if self.real:
            times = self.real.round(launches)
        else:
            times = {key: getattr(launch, "seconds", 1.0) for key, launch in launches.items()}
        return {key: self._claimed(key, seconds) for key, seconds in times.items()}

    def _claimed(self, key, seconds):
        claims, is_library = self.rig.claimed_seconds, key is None or isinstance(key, str)
        if self.rig.claimed_by_problem:
            return self.rig.claimed_by_problem(self.problem, is_library)
        if is_library:
            return claims.get(key, claims.get("library", seconds))
        return claims.get("hip" if str(key).startswith("hip") else self.ranked.index(key), seconds)
