"""The pieces of a decoding layer, and a check that counts their launches."""

import contextlib
from unittest import mock

import torch
from harness import assert_accurate, in_float64, ours, randn
from hip_helpers import recording
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_rocm.emulator import dispatch
from inductor_rocm.ops.gemm.projection.task import ProjectionTask


def weights(*widths, k, dtype=torch.half):
    return [randn(n, k, dtype=dtype) / k**0.5 for n in widths]


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def by_neighbours(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def partly(rotate, count):
    def rotate_some(x, cos, sin):
        return torch.cat(
            [rotate(x[..., :count], cos[..., :count], sin[..., :count]), x[..., count:]], -1
        )

    return rotate_some


def projections(launched):
    """The config of each launch of the projection kernel, and whether it normalised."""
    return [
        kernel.source.config | {"normalises": "prologue(" in kernel.source.text}
        for kernel in launched.hip
        if "teams" in kernel.source.config
    ]


def count(launched):
    return len(launched.hip) + len(launched.triton)


@contextlib.contextmanager
def later_workgroups_first():
    """The emulator runs workgroups side by side, which would hide a race between them."""
    scheduler = dispatch.Scheduler

    def reversed_halves(launch, groups, *rest):
        middle = groups.start + len(groups) // 2
        if groups.start < middle:
            scheduler(launch, range(middle, groups.stop), *rest).run()
            groups = range(groups.start, middle)
        return scheduler(launch, groups, *rest)

    with mock.patch.object(dispatch, "Scheduler", reversed_halves):
        yield


def check(function, arch, *args, **options):
    """Hold the results, and the arguments afterwards, to float64. Return what was launched."""

    def call(each, arguments):
        arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
        leaves = tree_leaves([each(*arguments), arguments])
        return [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]

    torch.compiler.reset()
    compiled = ours(function, arch, **{"kernels": "auto", "blas": "none", **options})
    with recording() as launched, torch.no_grad(), later_workgroups_first():
        result = call(compiled, args)
    assert_accurate(result, call(function, args), call(function, in_float64(args)))
    return launched


@contextlib.contextmanager
def only_configs(is_wanted):
    """The projection is taken whatever it costs, with the best config that is wanted."""
    serves = ProjectionTask._serves
    with (
        mock.patch.object(ProjectionTask, "_serves", lambda s, c: is_wanted(c) and serves(s, c)),
        mock.patch.object(ProjectionTask, "estimated_seconds", lambda *_: 0.0),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
