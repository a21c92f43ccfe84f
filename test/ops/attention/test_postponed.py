"""In inference, the choice between our attention and PyTorch's waits until the graph is traced."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches_eager, randn

from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.ops.attention import postponed
from inductor_rocm.ops.attention.op import Attention
from inductor_rocm.ops.attention.problem import AttentionProblem

attend = F.scaled_dot_product_attention


def viewed(q, k, v):
    return attend(q, k, v).transpose(1, 2).reshape(1, 48, 32)


def written(q, k, v):
    out = attend(q, k, v).mul_(2)
    return out, out[0]


def twice(q, k, v):
    return attend(attend(q, k, v), k, v)


def in_a_branch(q, k, v):
    return torch.cond(q.sum() < 1e4, lambda *x: attend(*x) + 0, lambda *x: x[0] * 2, (q, k, v))


@pytest.fixture
def kernels(monkeypatch):
    """For each graph, the attention ops that are left once the choice is made."""
    monkeypatch.setattr(AttentionProblem, "ranked", lambda *_: [AttentionConfig(32, 32, 2, 1)])
    found, prepare = [], Attention.prepare

    def names(module):
        nodes = postponed.graphs.all_nodes(module)
        return [node.target.namespace for node in nodes if "attention" in str(node.target)]

    def noting(op, module, selector):
        traced = names(module)
        prepare(op, module, selector)
        found.append((len(traced), names(module)))

    monkeypatch.setattr(Attention, "prepare", noting)
    return found


def inputs():
    return [randn(1, 2, 48, 16) for _ in "qkv"]


@pytest.mark.parametrize(("library", "winner"), [(2e-3, "inductor_rocm"), (0.5e-3, "aten")])
@pytest.mark.parametrize("function", [viewed, written, twice, in_a_branch])
def test_only_the_winner_is_left(rig, kernels, function, library, winner):
    rig.claimed_by_problem = lambda _, is_library: library if is_library else 1e-3
    assert_matches_eager(rig.compile(function), function, *inputs())
    calls = 1 + (function is twice)
    assert kernels == [(3 * calls, [winner] * calls)]


def test_a_known_choice_is_made_at_once(rig, kernels):
    for function in (viewed, written):
        rig.compile(function)(*inputs())
    assert [traced for traced, _ in kernels] == [3, 1]


@pytest.mark.parametrize("prefers_ours", [False, True])
def test_results_whose_strides_differ_are_chosen_between_at_once(prefers_ours):
    ours, theirs = torch.zeros(2, 3), torch.ones(3, 2).T
    chosen = postponed.Postponed().choose(ours, theirs, lambda: prefers_ours)
    torch.testing.assert_close(chosen, ours if prefers_ours else theirs, check_stride=True)
