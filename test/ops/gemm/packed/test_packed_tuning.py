"""The tuner with packed weights: its inputs, its rivals, and its memory."""

import dataclasses

import pytest
import torch.nn.functional as F
from harness import ON_GPU, operands_of, randn
from hip_helpers import recording
from packed_helpers import assert_like_a_matmul, packed_launches, sampled
from rig import task_of

from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics.gemm.packed import StreamConfig
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.shapes import packed_problem
from inductor_rocm.tuning import verify


@pytest.mark.parametrize("name", FORMATS)
def test_the_tuners_inputs_give_outputs_of_a_modest_size(name):
    task = task_of(packed_problem((4, 64, 512), "fp16", name))
    (sample,) = verify.samples(task.problem, operands_of(task).tensors)
    assert 0.1 < sample.expected.values.std() < 10


def test_a_few_rows_are_tuned_without_a_library_and_found_again(rig):
    problem = packed_problem((1, 64, 512), "bf16", "q4_k")
    entry = rig.tune(problem)
    assert entry.status is Status.COMPLETE
    assert not entry.libraries
    assert isinstance(entry.trials[0].config, StreamConfig)
    assert "b=Q4_K#" in entry.key.problem
    assert Store().get(entry.key).best.config == entry.best.config
    assert "b" not in rig.plans[0].tensors


def test_a_kernel_that_misreads_one_bit_is_ruled_out(rig, monkeypatch):
    launches = PackedTask.launches

    def planted(task, config):
        first, *rest = launches(task, config)
        if config == task.configs[0]:
            body = first.template.body.replace("in_byte<2, 4>", "in_byte<1, 4>")
            first = dataclasses.replace(
                first, template=dataclasses.replace(first.template, body=body)
            )
        return [first, *rest]

    monkeypatch.setattr(PackedTask, "launches", planted)
    entry = rig.tune(packed_problem((1, 32, 256), "fp16", "q6_k"), kernels="hip")
    assert [trial.outcome for trial in entry.trials].count(Outcome.WRONG) == 1
    assert entry.best


@pytest.mark.parametrize("winner", ["library", "ours"])
def test_many_rows_compete_with_widening_and_the_library(rig, winner):
    def seconds(problem, is_library):
        if not isinstance(problem, PackedProblem):
            return 1e-3 if winner == "ours" else 1e-5  # the widening
        return 1e-4 if is_library else 2e-4

    rig.claimed_by_problem = seconds
    (dequantise, tensors), x, bias = sampled("iq4_nl", 48, 128), randn(40, 128) / 16, randn(48)
    with recording() as launched:
        layer = rig.compile(lambda x, bias, *t: F.linear(x, dequantise(*t), bias))
        layer(x, bias, *tensors)
        launched.hip.clear(), launched.triton.clear()
        assert_like_a_matmul(layer(x, bias, *tensors), x, dequantise(*tensors), bias)
    assert len(packed_launches(launched)) == (winner == "ours")
    assert [kernel.source.template for kernel in launched.hip].count("widen") == (
        winner == "library"
    )


@pytest.mark.skipif(ON_GPU, reason="plans for a card of our choice")
def test_a_vocabulary_is_timed_on_fewer_columns_where_memory_is_short(rig):
    task = task_of(packed_problem((1, 128256, 4096), "bf16", "q6_k"), rig.runtime)
    smaller = task.plan(200 * 2**20).problem
    assert smaller.n.value < 128256 / 2
    assert smaller.recipe.weight == task.problem.recipe.weight
    assert smaller.recipe.nbytes == smaller.n.value * 4096 // 256 * 210
    assert smaller.k.value == 4096
