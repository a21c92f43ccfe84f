"""What the convolution's tests share."""

import contextlib
import dataclasses
from unittest import mock

import torch
from harness import assert_accurate, in_float64, ours, randn, strided

from inductor_rocm.ops.conv.problem import Axis, ConvProblem
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.tuning.tensors import Dim

CHIPS = ("gfx1101", "gfx1201", "gfx942", "gfx950")
# The groups, and each one's input and output channels.
DENSE = [(1, 3, 20), (1, 32, 40), (1, 16, 3), (1, 24, 16), (1, 1, 1), (1, 64, 16)]
GROUPED = [(2, 16, 8), (3, 5, 7), (16, 1, 1), (5, 1, 3), (6, 2, 2), (8, 4, 4)]


def convs(launches):
    return [launch for launch in launches if launch.template == "conv"]


def templates(model, arch, **options):
    return ours(model, arch, **{"kernels": "auto", "conv": "templates", **options})


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def check(compiled, model, *args):
    """The values, and the strides on which later code may rely."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = compiled(*args)
        assert_accurate(result, model(*args), in_float64(model)(*in_float64(args)))
    return result


@contextlib.contextmanager
def choosing(pick):
    """Give each convolution the config that `pick` makes of its ranked ones."""
    ranked = ConvTask.triton_configs
    with (
        mock.patch.object(ConvTask, "triton_configs", lambda self: [pick(ranked(self))]),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@dataclasses.dataclass
class Case:
    axes: list
    transposed: bool
    groups: int
    args: tuple = dataclasses.field(repr=False)
    shapes: list

    def __call__(self, x, weight, bias):
        _, stride, padding, dilation, extra = zip(*self.axes, strict=True)
        geometry = stride, padding, dilation, self.transposed, extra, self.groups
        return torch.convolution(x, weight, bias, *geometry)


def random_case(rng):
    rank, transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.35
    groups, group_in, group_out = rng.choice(DENSE + GROUPED)
    axes, image = [], []
    while len(axes) < rank:
        kernel = rng.choice([1, 2, 3, 3, 4, 5, 9][: 9 - 2 * rank])
        stride, dilation = rng.choice([1, 1, 2, 2, 3, 4]), rng.choice([1, 1, 2, 3])
        extra = rng.randrange(stride) if transposed else 0
        axis = Axis(kernel, stride, rng.choice([0, 1, 1, 3]), dilation, extra)
        size = rng.randint(1, [40, 12, 6][rank - 1])
        if 0 < axis.output_size(size, transposed) <= [99, 20, 8][rank - 1]:
            axes.append(axis)
            image.append(size)
    dtype = rng.choice([torch.float16, torch.float16, torch.bfloat16, torch.float32])

    def tensor(*size):
        layout = rng.choice([torch.clone, channels_last, lambda _: strided(rng, size, dtype)])
        return layout(randn(*size, dtype=dtype))

    channels = (groups * group_in, group_out) if transposed else (groups * group_out, group_in)
    x = tensor(rng.randint(1, 3), groups * group_in, *image)
    weight = tensor(*channels, *(axis.kernel for axis in axes))
    bias = strided(rng, [groups * group_out], dtype) if rng.random() < 0.5 else None
    shapes = [(tuple(each.shape), each.stride()) for each in (x, weight)]
    return Case(axes, transposed, groups, (x, weight, bias), [dtype, *shapes])


def dense_conv(batch, image, in_channels, out_channels, kernel, *, stride=1, dynamic=False, **rest):
    """The problem of a layer with a bias, padded by half its kernel."""
    batch, *image = (Dim(size, 1 if dynamic else None) for size in (batch, *image))
    return ConvProblem(
        batch=batch,
        image=tuple(image),
        in_channels=in_channels,
        out_channels=out_channels,
        axes=(Axis(kernel, stride, kernel // 2),) * len(image),
        **{"dtype": "fp16", "bias": True, **rest},
    )
