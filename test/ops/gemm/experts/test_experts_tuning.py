"""The tuner times experts with uneven loads, and on fewer of them where memory is short."""

import pytest
import torch
from harness import operands_of
from test_grouped import assert_grouped, ends_of, experts_launches, matrix

from inductor_rocm.cache.entry import Status
from inductor_rocm.cache.store import Store
from inductor_rocm.ops.gemm.experts.task import ExpertsTask


@pytest.mark.parametrize("is_short", [False, True])
def test_a_grouped_matmul_is_tuned(rig, launches, monkeypatch, is_short):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 0)})
    if is_short:
        stand_ins = ExpertsTask.stand_ins
        monkeypatch.setattr(ExpertsTask, "stand_ins", lambda task: iter([*stand_ins(task)][1:]))
    rig.claimed_by_problem = lambda *_: 1e-3
    operands = matrix(96, 32), matrix(8, 32, 16), ends_of(0, 50, 1, 5, 0, 20, 9, 11)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_grouped(rig.compile(torch._grouped_mm)(*operands), *operands)
    ((_, entry),) = Store().entries()
    assert entry.status is (Status.REDUCED if is_short else Status.COMPLETE)
    assert experts_launches(launches)[-1].constants["BLOCK_N"] == entry.best.config.block_n
    loads = operands_of(rig.task).tensors["groups"].diff()
    assert loads.max() > 2 * loads.min() >= 0
