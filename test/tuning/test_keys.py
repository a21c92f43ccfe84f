"""A cache key hashes the text that its kernels use, and no other."""

import dataclasses

import pytest
from conv_helpers import dense_conv
from rig import task_of

from inductor_rocm import templates
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.gemm.shapes import dense_problem, packed_problem
from inductor_rocm.tuning.keys import cache_key
from inductor_rocm.tuning.tensors import Dim

DENSE = dense_problem((8, 64, 64), "fp16", "rc", bias=False)
SIZES = dict.fromkeys(["batch", "heads", "queries", "keys"], Dim(64))
PROBLEMS = {
    "dense": DENSE,
    "int8": packed_problem((8, 64, 64), "fp16", "int8"),
    "siblings": dataclasses.replace(DENSE, siblings=(DENSE,)),
    "conv": dense_conv(1, (6, 6), 16, 16, 3),
    "attention": AttentionProblem(dtype="fp16", head_dim=64, value_dim=64, **SIZES),
}


@pytest.mark.parametrize(
    ("edited", "retuned"),
    [
        ("gemm/weights/packed.py.jinja", {"int8"}),
        ("gemm/packed/streamed.h", {"int8"}),
        ("gemm/finish/siblings.py.jinja", {"siblings"}),
        ("gemm/few_rows.h", {"dense", "int8"}),
        ("gemm/loop.py.jinja", {"dense", "int8", "siblings"}),
        ("conv/conv.py.jinja", {"conv"}),
        ("attention/forward.py.jinja", {"attention"}),
        ("attention/dq.py.jinja", set()),
        ("shared/dies.py.jinja", set(PROBLEMS)),
    ],
)
def test_an_edit_retunes_only_what_uses_it(edited, retuned, monkeypatch):
    def keys():
        templates.triton_source.cache_clear()
        found = {name: cache_key(task_of(problem)) for name, problem in PROBLEMS.items()}
        templates.triton_source.cache_clear()
        return found

    before, text = keys(), templates.text
    monkeypatch.setattr(templates, "text", lambda path: "edit\n" * (path == edited) + text(path))
    assert {name for name, key in keys().items() if key != before[name]} == retuned
