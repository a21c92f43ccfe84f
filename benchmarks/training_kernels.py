"""Our templates alone against the vendor's libraries, on what training needs beside 16-bit GEMMs.

backward   both gradients of ResNet-50's and a UNet's convolutions
depthwise  ConvNeXt's and MobileNet's depthwise layers, and ResNeXt's small groups
fp32       GEMMs without TF32
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from common import describe_machine, empty_tuning_cache, gpu_seconds

from inductor_rocm.backend import compile_graph
from inductor_rocm.support.tables import format_table
from inductor_rocm.tools.compare.measure import captured, error

# The batch, the image's side, the channels before and after, the kernel, the stride, the groups.
RESNET = [
    (64, 224, 3, 64, 7, 2, 1),
    (64, 56, 64, 64, 3, 1, 1),
    (64, 56, 64, 256, 1, 1, 1),
    (64, 56, 128, 128, 3, 2, 1),
    (64, 28, 512, 128, 1, 1, 1),
    (64, 14, 256, 256, 3, 1, 1),
    (64, 14, 1024, 2048, 1, 2, 1),
    (64, 7, 512, 512, 3, 1, 1),
]
UNET = [(4, 64, 320, 320, 3, 1, 1), (4, 32, 640, 640, 3, 1, 1), (4, 16, 2560, 1280, 3, 1, 1)]
CONVNEXT = [(64, 56 >> n, 96 << n, 96 << n, 7, 1, 96 << n) for n in range(4)]
MOBILENET = [
    (64, side, channels, channels, 3, stride, channels)
    for side, channels, stride in ((112, 32, 1), (112, 96, 2), (56, 144, 1), (14, 576, 1))
]
RESNEXT = [(64, 56, 128, 128, 3, 1, 32), (64, 28, 256, 256, 3, 1, 32)]
GEMMS = [(4096, 4096, 4096), (1024, 1024, 1024), (4608, 3072, 3072), (8192, 768, 3072)]


class Case(NamedTuple):
    group: str  # of the geometric means
    name: str
    function: Callable[..., object]
    inputs: list[torch.Tensor]


def _image(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda").bfloat16().to(memory_format=torch.channels_last)


def _layer(group: str, layer: tuple[int, ...], is_backward: bool) -> Case:
    batch, side, before, after, kernel, stride, groups = layer
    x, weight = _image(batch, before, side, side), _image(after, before // groups, kernel, kernel)
    geometry = [stride] * 2, [kernel // 2] * 2, [1, 1], False, [0, 0], groups
    name = f"{before} > {after} at {side}, {kernel}x{kernel}, stride {stride}"
    if not is_backward:
        return Case(group, name, lambda *x: [torch.convolution(*x, None, *geometry)], [x, weight])
    upstream = _image(*torch.convolution(x, weight, None, *geometry).shape)
    wanted = [before > 3, True, False]  # a first layer's input needs none

    def gradients(*tensors: torch.Tensor) -> list[torch.Tensor]:
        found = torch.ops.aten.convolution_backward(*tensors, None, *geometry, wanted)
        return [*found[not wanted[0] : 2]]

    return Case(group, name, gradients, [upstream, x, weight])


def cases(kind: str) -> Iterator[Case]:
    if kind == "backward":
        yield from (_layer("backward", layer, True) for layer in RESNET + UNET)
    for group, layers in {"depthwise": CONVNEXT + MOBILENET, "small groups": RESNEXT}.items():
        for layer in layers if kind == "depthwise" else ():
            yield from (_layer(group, layer, False), _layer(f"{group}, backward", layer, True))
    for m, n, k in GEMMS if kind == "fp32" else ():
        inputs = [torch.randn(rows, k, device="cuda") for rows in (m, n)]
        yield Case("fp32", f"{m}x{n}x{k}", lambda x, weight: [x @ weight.T], inputs)


def main() -> None:
    kinds = "backward", "depthwise", "fp32"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    print(describe_machine(), flush=True)
    chosen = [case for kind in parser.parse_args().kinds for case in cases(kind)]
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = len(chosen) + 1
    ours = functools.partial(
        torch.compile,
        backend=compile_graph,
        dynamic=False,
        options={"blas": "none", "conv": "templates"},
    )
    rows, ratios = [], {}
    with empty_tuning_cache():
        ours(lambda: [case.function(*case.inputs) for case in chosen])()  # all builds overlap
        for group, name, function, inputs in chosen:
            calls = [functools.partial(each, *inputs) for each in (function, ours(function))]
            assert error(calls[1](), calls[0]()) < 1e-2, name
            library, own = gpu_seconds(dict(enumerate(map(captured, calls))), rounds=9).values()
            ratios.setdefault(group, []).append(own / library)
            rows.append(
                [group, name, f"{library * 1e6:.1f}", f"{own * 1e6:.1f}", f"{own / library:.2f}"]
            )
            print(*rows[-1], flush=True)
    print(format_table(("", "", "library, us", "ours, us", "ours / library"), rows))
    for group, each in ratios.items():
        print(f"{group}: {statistics.geometric_mean(each):.2f} of the library's time")


if __name__ == "__main__":
    main()
