"""The tuner times experts with uneven loads, and on fewer of them where memory is short."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, in_float64, operands_of, runtime_of
from nvidia_cards import H200
from test_grouped import assert_grouped, ends_of, experts_launches, in_a_loop, matrix

from inductor_rocm.cache.entry import Status
from inductor_rocm.cache.store import Store
from inductor_rocm.cli import main
from inductor_rocm.heuristics import rank_gemm
from inductor_rocm.heuristics.gemm.experts import in_turns
from inductor_rocm.ops.gemm.experts import library
from inductor_rocm.ops.gemm.experts.custom_op import Kind
from inductor_rocm.ops.gemm.experts.task import ExpertsTask
from inductor_rocm.ops.gemm.shapes import grouped_problem
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.tuning.tensors import Dim, Operand


@pytest.mark.parametrize("is_short", [False, True])
def test_a_grouped_matmul_is_tuned(rig, launches, monkeypatch, is_short):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 0)})
    monkeypatch.setattr(library, "takes", lambda *_: False)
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


@pytest.mark.parametrize("library_wins", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_pytorchs_kernel_competes_where_it_is_one(rig, launches, monkeypatch, library_wins):
    def block(multiply, x, up, down, bias, keys, ends):
        experts, order = keys.sort()
        gate, other = (multiply(x[order // 2], up, ends) + bias[experts]).chunk(2, -1)
        result = multiply(F.silu(gate) * other, down, ends)
        return torch.empty_like(result).index_put([order], result)

    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 0)})
    monkeypatch.setattr(library, "takes", lambda *_: True)
    rig.claimed_by_problem = lambda _, is_library: 1e-3 if is_library == library_wins else 2e-3
    keys = torch.arange(48, device=DEVICE) % 3
    args = (
        matrix(24, 16),
        matrix(3, 16, 32),
        matrix(3, 16, 8),
        matrix(3, 32),
        keys,
        ends_of(16, 16, 16),
    )
    with torch._inductor.config.patch(fx_graph_cache=False):
        result = rig.compile(block)(torch._grouped_mm, *args)
    assert_accurate(result, block(in_a_loop, *args), block(in_a_loop, *in_float64(args)))
    assert len(experts_launches(launches)) == (0 if library_wins else 2)


@pytest.mark.parametrize(("rows_each", "stages"), [(128, 3), (4096, 5)])
def test_a_weights_gradient_gets_no_deeper_pipeline_than_its_loop_fills(rows_each, stages):
    forward = grouped_problem((128 * rows_each, 1536, 2048), "bf16", "cr", 128, None)
    problem = replace(
        forward,
        form=forward.form._replace(kind=Kind.DEPTH),
        m=forward.k,
        k=forward.m,
        a=Operand((Dim(1), forward.k)),
        b=Operand((forward.n, Dim(1))),
    )
    configs = ExpertsTask(problem, EmulatedRuntime(torch.device("cpu"), H200, True)).configs
    first = next(x for x in configs if (x.block_m, x.block_n, x.block_k) == (128, 128, 32))
    assert first.num_stages == stages
    assert {*configs} == {*in_turns([problem.typical().ranked(H200)])}


def test_the_ranking_is_the_tuners(capsys):
    problem = grouped_problem((16384, 1536, 2048), "bf16", "rc", 128, None)
    ranked = rank_gemm("gfx1201", m=16384, n=1536, k=2048, dtype="bf16", experts=128)
    assert ranked[:8] == ExpertsTask(problem, runtime_of("gfx1201")).configs[:8]
    assert not library.takes(problem, runtime_of("gfx942").target)
    command = (
        "configs 8x2880x2880 --experts 32 --weights mxfp4 --arch gfx1201 --top 1 --build --json"
    )
    assert main(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["configs"][0]["built"]["vgprs"] > 0


@pytest.mark.sweep
def test_pytorchs_kernel_takes_rows_straight_from_a_sort(rig, launches, monkeypatch):
    def block(multiply, x, weights, keys, ends):
        return multiply(x[keys.argsort(stable=True)], weights, ends)

    monkeypatch.setattr(library, "takes", lambda *_: True)
    rig.claimed_by_problem = lambda _, is_library: 1e-3 if is_library else 2e-3
    keys = torch.arange(48, device=DEVICE) % 3
    args = matrix(48, 16), matrix(3, 16, 32), keys, ends_of(16, 16, 16)
    with torch._inductor.config.patch(fx_graph_cache=False):
        result = rig.compile(block)(torch._grouped_mm, *args)
    assert_accurate(result, block(in_a_loop, *args), block(in_a_loop, *in_float64(args)))
    assert not experts_launches(launches)
