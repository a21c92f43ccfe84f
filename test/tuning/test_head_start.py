"""What starts while Dynamo traces a process's first frame for us."""

import contextlib
import gc
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from harness import DEVICE, assert_matches_eager, randn
from torch import distributed
from torch._dynamo.comptime import comptime
from torch._inductor import config

import inductor_rocm
from inductor_rocm.cache import probes
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import compile as inductor
from inductor_rocm.compat import triton_build
from inductor_rocm.options import parse_options
from inductor_rocm.runtime.processes import Child
from inductor_rocm.tuning import head_start
from inductor_rocm.tuning.vendor import probe


@pytest.fixture
def started(rig, monkeypatch):
    """A process that has used its GPU, and has yet to compile."""
    started = SimpleNamespace(pools=[], probes=[])

    def new_probe(*args):
        started.probes.append(Child(*args))
        return started.probes[-1]

    monkeypatch.setattr(head_start, "_hashing", None)
    gpu = SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setattr(head_start, "torch", SimpleNamespace(cuda=gpu, version=torch.version))
    monkeypatch.setattr(inductor, "maybe_warm_pool", lambda: started.pools.append(True))
    monkeypatch.setattr(probe, "Child", new_probe)
    with config.patch(worker_start_method="subprocess"):
        yield started
    head_start.finish()


def seen_by_dynamo(look, **how):
    """What `look` returns while Dynamo traces a frame, which then fails."""
    seen = []

    def note(_):
        seen.append(look())

    def failing(x):
        comptime(note)
        return x @ x.sum()

    torch.compiler.reset()
    with pytest.raises(Exception, match="fake tensor"):
        torch.compile(failing, **{"backend": "inductor_rocm"} | how)(torch.ones(2))
    return seen[0]


def test_the_processes_start_once_and_an_unused_probe_ends_with_the_frame(started, rig):
    def running():
        return len(started.pools), [each.is_alive for each in started.probes]

    assert seen_by_dynamo(running) == (1, [True])
    assert seen_by_dynamo(running) == (1, [False])
    assert not rig.probe.requests


def test_the_process_that_stands_by_does_the_probe(started, rig):
    assert_matches_eager(rig.compile(torch.mm), torch.mm, randn(40, 64), randn(64, 48))
    assert (len(started.probes), [each["dtype"] for each in rig.probe.requests]) == (1, ["fp16"])
    assert probes.any_in(Store())


@pytest.mark.parametrize("why", ["probed before", "no library", "ranks"])
def test_no_process_stands_by_for_a_probe_that_is_unlikely(started, why, monkeypatch):
    if why == "probed before":
        probes.save(Store(), "0" * 32, "a GPU", {"own": ""})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2" if why == "ranks" else "1")
    seen_by_dynamo(tuple, options={"blas": "none"} if why == "no library" else {})
    assert (started.probes, started.pools) == ([], [True])


@pytest.mark.parametrize("backend", ["inductor_rocm", "inductor"])
@pytest.mark.parametrize("options", [{}, {"compile_threads": 1}], ids=["default", "own pool"])
def test_inductors_workers_wait_for_options_that_concern_them(started, backend, options):
    with contextlib.ExitStack() as switch:
        if backend == "inductor":
            inductor_rocm.enable()
            switch.callback(inductor_rocm.disable)
        seen_by_dynamo(tuple, backend=backend, options=options)
    assert (len(started.probes), len(started.pools)) == (1, not options)


@pytest.mark.parametrize("backend", ["inductor_rocm", "inductor", "eager"])
def test_other_backends_are_left_alone(started, backend):
    before, is_ours = gc.get_threshold(), backend == "inductor_rocm"
    assert (seen_by_dynamo(gc.get_threshold, backend=backend)[2] > 10**6) is is_ours
    assert len(started.probes) == len(started.pools) == is_ours
    assert gc.get_threshold() == before


def test_a_backend_with_attributes_of_its_own_is_left_alone():
    class Backend:
        kwargs = config = None

        def __call__(self, module, inputs):
            return module

    assert torch._dynamo.optimize(Backend())(torch.neg)(torch.ones(())) == -1


def test_we_are_recognised_under_ddp(started, rig):
    """The corrections that Dynamo needs depend on that too."""

    class Model(torch.nn.Linear):
        def forward(self, x):
            return self.bias + (1 if len(x) // 2 // -7 == -2 else 5)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, x = Model(1, 1, device=DEVICE), torch.ones(29, 1, device=DEVICE)
        torch._dynamo.mark_dynamic(x, 0)
        compiled = torch.nn.parallel.DistributedDataParallel(rig.compile(model))
        torch.testing.assert_close(compiled(x), model(x))
    finally:
        distributed.destroy_process_group()
    assert started.pools == [True]


def test_a_probe_that_ends_while_it_stands_by_still_says_why(started, monkeypatch):
    monkeypatch.setattr(probe, "COMMAND", [sys.executable, "-S", "-c", "import a_missing_module"])
    with probe.standing_by():
        with pytest.raises(EOFError):
            started.probes[0].receive(60)
        with pytest.raises(probe.Inconclusive, match="a_missing_module"):
            probe.faults(torch.device("cpu"), "fp16", ["own"], "rocblas", float("inf"))


def test_triton_is_hashed_once_and_in_a_thread(started, monkeypatch):
    threads, usual = [], sys.getswitchinterval()
    monkeypatch.setattr(triton_build, "warm_up", lambda: threads.append(threading.get_ident()))
    for _ in range(2):
        with head_start.while_tracing(parse_options()):
            head_start.finish()
    assert len(threads) == 1
    assert threading.get_ident() not in threads
    assert sys.getswitchinterval() == usual
