"""`explain` reports on the model that it was given, and leaves that model as it was."""

import functools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing

import inductor_rocm
from inductor_rocm.compat.fakes import Fakes
from inductor_rocm.tools.explain.copying import copy_call

explain = functools.partial(inductor_rocm.explain, arch="gfx1100")
aten = torch.ops.aten


def meta(*size, dtype=torch.float16, **kwargs):
    return torch.empty(size, dtype=dtype, device="meta", **kwargs)


class Wrapper(torch.Tensor):
    """A weight whose data is in other tensors, as torchao's are."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Wrapper"

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return args[0] @ args[1].codes.to(args[0].dtype).T * args[1].scale
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func in (aten.detach.default, aten.alias.default)
        return return_and_correct_aliasing(func, args, kwargs, cls(args[0].codes, args[0].scale))


class TraceableWrapper(Wrapper):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return TraceableWrapper(**inner)


class Packed(nn.Parameter):
    """A parameter of bytes that stays of its class through every op, as GGUF's does."""

    def __new__(cls, data, bits):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.bits = bits
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        bits = next(vars(arg).get("bits") for arg in args if isinstance(arg, Packed))
        return cls(result, bits) if isinstance(result, torch.Tensor) else result

    def __deepcopy__(self, memo):
        raise AssertionError("this would copy the data")


class PackedLinear(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = Packed(torch.zeros(64, 128, dtype=torch.uint8, device=device), bits=4)

    def forward(self, x):
        assert type(self.weight) is Packed
        codes = torch.Tensor._make_subclass(torch.Tensor, self.weight.view(64, -1))
        return F.linear(x, torch.cat([codes & 15, codes >> self.weight.bits], 1).to(x.dtype))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrapper_subclass_keeps_its_own_tensors(device):
    layer, x = nn.Linear(256, 128, bias=False), torch.zeros(4, 256, device=device).half()
    codes = torch.zeros(128, 256, dtype=torch.int8, device=device)
    weight = TraceableWrapper(codes, torch.ones(128, device=device).half())
    layer.weight = nn.Parameter(weight, requires_grad=False)
    report = explain(layer, (x,))
    (kernel,) = report.kernels
    assert kernel.template == "packed_gemm"
    assert report.peak_bytes == 128 * 256 + 2 * (128 + 4 * 256 + 4 * 128)
    assert report.library_calls == []
    assert layer.weight.codes is codes


def test_a_wrapper_that_dynamo_cannot_trace_is_copied_too():
    weight = Wrapper(meta(8, 16, dtype=torch.int8), meta(8))
    _, (copied,), _ = copy_call(fakes := Fakes(), None, (weight,), {})
    assert (type(copied), copied.codes.dtype, copied.device.type) == (Wrapper, torch.int8, "cpu")
    assert fakes.nbytes == 8 * 16 + 2 * 8


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_parameter_keeps_its_subclass(device):
    report = explain(PackedLinear(device), (meta(4, 256),))
    assert [kernel.template for kernel in report.kernels] == ["packed_gemm"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("backward", [False, True])
def test_a_subclass_of_an_argument_passes_through_graph_breaks(backward):
    layer = nn.Linear(32, 32, device="meta").half()

    def model(x):
        y = layer(x)
        torch._dynamo.graph_break()
        assert type(y) is Tagged
        return layer(y.relu_())

    report = explain(model, (meta(16, 32).as_subclass(Tagged),), backward=backward)
    assert [kernel.template for kernel in report.kernels].count("gemm") == (5 if backward else 2)


def test_a_parameter_keeps_its_attributes():
    layer = nn.Linear(64, 64, bias=False, device="meta").half()
    layer.weight.state = types.SimpleNamespace(scale=meta(64), device=layer.weight.device)

    def model(x):
        state = layer.weight.state
        return layer(x) * state.scale + torch.ones(64, device=state.device, dtype=x.dtype)

    assert explain(model, (meta(8, 64),)).peak_bytes == 2 * (64 * 64 + 64 + 2 * 8 * 64)
    assert layer.weight.state.scale.is_meta


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_of_one_storage_stay_so(device):
    flat = torch.zeros(64, device=device)
    views = flat[8:24].view(4, 4).T, nn.Parameter(flat[32:]), flat.view(torch.cfloat).conj()
    _, copies, _ = copy_call(fakes := Fakes(), None, (*views, views[1]), {})
    assert len({copy.untyped_storage() for copy in copies}) == 1
    assert copies[1] is copies[3]
    assert fakes.nbytes == flat.nbytes
    for copy, view in zip(copies, views, strict=False):
        assert (copy.stride(), copy.storage_offset()) == (view.stride(), view.storage_offset())
        assert (copy.is_conj(), copy.requires_grad) == (view.is_conj(), view.requires_grad)
        assert isinstance(copy, nn.Parameter) == isinstance(view, nn.Parameter)


def test_an_argument_from_an_earlier_op_may_be_written_in_place():
    x = meta(64, requires_grad=True) * 2
    assert explain(lambda x: x.sin_(), (x,), backward=True).kernels


@pytest.mark.parametrize("device", [torch.device("meta"), "meta", torch.device("cuda:1"), "cuda"])
def test_an_object_may_remember_its_device(device):
    def model(x, cache, **settings):
        positions = torch.arange(8, device=cache.device)
        return x + positions + torch.ones(8, device=settings["device"]) + len(cache.names["meta"])

    cache = types.SimpleNamespace(device=device, names={"meta": "meta"})
    assert len(explain(model, (meta(8), cache), {"device": device}).kernels) == 1
    assert cache.device == device


def test_the_default_device_is_passed_over():
    with torch.device("meta"):
        assert len(explain(lambda x: x + torch.arange(8), (meta(8),)).kernels) == 1


TABLES = {"first": [meta(32)]}


def looked_up(depth, scale=meta(32)):  # noqa: B008
    return looked_up(depth - 1) if depth else TABLES["first"][0] * scale


def test_tensors_are_found_in_containers_and_through_functions():
    held, guarded = types.SimpleNamespace(rows=(meta(32),)), [threading.Lock(), torch.ones(32)]
    layer = nn.Identity()
    layer.plain, layer.shift = {"a": [meta(32)]}, lambda x: x + held.rows[0]

    @torch.no_grad()
    def model(x):
        return (layer.shift(x) * layer.plain["a"][0] + looked_up(2) + guarded[1]).half()

    assert explain(model, (meta(32),)).peak_bytes == 6 * 2 * 32 + 4 * 32


INPUTS = []


def note_input(module, args):
    INPUTS.append(args[0])


def test_what_a_model_changes_is_left_as_it_was():
    layer, state = nn.Linear(8, 8), {"steps": torch.zeros(())}
    seen = layer.seen = []
    layer.register_forward_hook(lambda module, args, output: seen.append(output))
    layer.register_forward_pre_hook(note_input)
    weight, x = layer.weight, torch.ones(2, 8)

    def model(x):
        state["steps"] = state["steps"] + 1
        torch.manual_seed(1)
        return layer(x.mul_(2)) * random.random() * float(np.random.rand())

    def random_state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before, steps = random_state(), state["steps"]
    explain(model, (x,))
    assert random_state() == before
    assert (seen, INPUTS, x.sum().item()) == ([], [], 16)
    assert state["steps"] is steps
    assert layer.weight is weight
    assert not {"as_subclass", "_make_subclass"} & vars(torch.Tensor).keys()


@pytest.mark.parametrize("kernels", ["auto", "hip"])
def test_a_buffer_that_is_overwritten_counts_once(kernels):
    def model(x, weight):
        y = x @ weight
        return y - y.amax(-1, keepdim=True)

    x, weight = meta(4096, 32), meta(32, 512)
    report = explain(model, (x, weight), kernels=kernels)
    assert report.peak_bytes == x.nbytes + weight.nbytes + 2 * 4096 * 512


@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w[:, :512], lambda w: w.view(1024, -1)])
def test_a_saved_view_of_a_weight_is_no_activation(view):
    x, weight = meta(16, 1024, requires_grad=True), meta(1024, 1024)
    report = explain(lambda x, weight: x @ view(weight).T.T, (x, weight), backward=True)
    assert weight.nbytes < report.peak_bytes <= weight.nbytes + 4 * x.nbytes


def test_saved_views_of_one_activation_count_once():
    def model(x, weight):
        y = x @ weight
        return torch.mm(y.T, y).sum()

    x, weight = meta(8192, 16), meta(16, 64, requires_grad=True)
    activation = 2 * 8192 * 64
    # The activation, and the two terms of its gradient.
    assert explain(model, (x, weight), backward=True).peak_bytes < x.nbytes + 3.5 * activation


@pytest.mark.parametrize("options", [{"mode": "lite"}, {"fallback_by_default": True}], ids=str)
def test_lite_mode_is_the_reason_for_what_it_leaves(options):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Linear(6, 8), nn.ReLU()).to("meta").half()
    report = explain(model, (meta(1, 4, 8, 8),), backward=True, **options)
    assert {"aten.mm", "aten.convolution", "aten.relu"} <= {c.op for c in report.library_calls}
    assert all("mode='lite'" in call.reason for call in report.library_calls)


def test_with_tuning_off_it_shows_the_library_that_a_gpu_would_call():
    a = torch.empty(64, 64, dtype=torch.half, device="meta")
    report = inductor_rocm.explain(torch.mm, (a, a), arch="gfx1100", tune="off")
    ((op, reason),) = [(call.op, call.reason) for call in report.library_calls]
    assert (op, report.kernels, "tuning is off" in reason) == ("aten.mm", [], True)
    forced = inductor_rocm.explain(torch.mm, (a, a), arch="gfx1100", tune="off", kernels="triton")
    assert [kernel.template for kernel in forced.kernels] == ["gemm"]


def test_the_gguf_layer_of_diffusers_is_one_packed_kernel():
    gguf = pytest.importorskip("gguf")
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")
    layer = utils.GGUFLinear(256, 64, compute_dtype=torch.half, device="meta")
    blocks = torch.empty(64, 144, dtype=torch.uint8, device="meta")
    layer.weight = utils.GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType.Q4_K)
    report = explain(layer, (meta(1, 256).half(),))
    assert [kernel.template for kernel in report.kernels] == ["packed_gemm"]
    assert not report.library_calls
