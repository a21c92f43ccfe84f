"""By the clock, each fusion is kept only where it is faster."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches_eager, on, randn
from hip_helpers import recording
from projection_helpers import check, count, only_configs, projections, rms_norm, weights

from inductor_rocm.cache.store import Store
from inductor_rocm.codegen.fuser import staging
from inductor_rocm.ops.gemm.projection.problem import ProjectionProblem


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 0)})
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def launched_for(rig, model, *inputs, **options):
    compiled = rig.compile(model, **options)
    compiled(*inputs)
    with recording() as launched:
        assert_matches_eager(compiled, model, *inputs)
    return launched


@pytest.mark.parametrize(("microseconds", "is_fused"), [(12, True), (13, False)])
def test_a_projection_may_take_as_long_as_the_kernel_that_it_saves(rig, microseconds, is_fused):
    def head(x, gain, matrix):
        return F.linear(rms_norm(x, gain), matrix)

    rig.claimed_by_problem = lambda problem, is_library: (
        1e-6 * (microseconds if isinstance(problem, ProjectionProblem) else 10 + 10 * is_library)
    )
    launched = launched_for(rig, head, randn(1, 64), randn(64), *weights(32, k=64))
    assert (len(projections(launched)), count(launched)) == (is_fused, 2 - is_fused)
    (stored,) = (each for _, each in Store().entries() if each.key.problem.startswith("projection"))
    assert stored.best.config.teams >= 2


@pytest.mark.parametrize(("microseconds", "is_fused"), [(19, True), (21, False)])
def test_a_gated_pair_must_beat_two_launches(rig, microseconds, is_fused):
    def mlp(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    rig.claimed_by_problem = lambda problem, is_library: (
        1e-6 * (microseconds if problem.gated else 10 + 10 * is_library)
    )
    launched = launched_for(rig, mlp, randn(32, 64), *weights(32, 32, k=64))
    assert ["GATED" in each.constants for each in launched.triton] == [is_fused] * (2 - is_fused)


def test_with_tuning_off_the_library_keeps_its_matmuls(rig):
    def head(x, gain, matrix):
        return F.linear(rms_norm(x, gain), matrix)

    launched = launched_for(rig, head, randn(1, 64), randn(64), *weights(32, k=64), tune="off")
    assert [each.template for each in launched.triton] == [None]
    assert not launched.hip


@on("gfx1100")
@pytest.mark.parametrize(("waves", "is_held"), [(4, False), (8, True)])
def test_the_tuners_norm_loads_as_much_and_as_often_as_a_models(arch, waves, is_held, monkeypatch):
    def head(x, residual, gain, matrix):
        return F.linear(rms_norm(x + residual, gain), matrix)

    def noting(program, layout, *rest, stock=staging._PrologueWriter):
        loads = [value for value in program.values if value.op is staging.Op.LOAD]
        is_tuners = all(each.detail.name == "a" for each in loads)
        seen.add((is_tuners, len(loads), layout.chunks is not None))
        return stock(program, layout, *rest)

    seen, inputs = set(), (randn(1, 4096), randn(1, 4096), randn(4096), *weights(32, k=4096))
    monkeypatch.setattr(staging, "_PrologueWriter", noting)
    with only_configs(lambda config: config.teams * config.num_warps == waves):
        assert count(check(head, arch, *inputs)) == 1
    assert seen == {(True, 3, is_held), (False, 3, is_held)}


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_the_tuners_norm_passes_the_tuners_check(rig, rows):
    def head(x, gain, matrix):
        return F.linear(rms_norm(x, gain), matrix)

    launched_for(rig, head, randn(rows, 136), randn(136), *weights(32, k=136))
    (stored,) = (each for _, each in Store().entries() if "projection norm" in each.key.problem)
    assert stored.trials
    assert all(trial.seconds for trial in stored.trials)
