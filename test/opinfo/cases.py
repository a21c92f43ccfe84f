"""The entries of the OpInfo database, and their seeded samples."""

import copy
import dataclasses
import functools
import random
import zlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# The entries that reach one of our own lowerings. The report names any that is missing here.
LOWERED = (
    *("mm", "addmm", "addmm.decomposed", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot"),
    *("matmul", "__rmatmul__", "einsum", "inner", "tensordot", "linalg.multi_dot", "cov"),
    *("corrcoef", "cdist", "linalg.matrix_power", "bmm.triton_optimized"),
    *("linalg.pinv.singular", "pca_lowrank", "svd_lowrank"),
    *(f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(f"nn.functional.{name}" for name in ("linear", "bilinear", "embedding_bag")),
    "nn.functional.linear_cross_entropy",
    "nn.functional.multi_head_attention_forward",
    "nn.functional.scaled_dot_product_attention",
)


@dataclasses.dataclass(frozen=True)
class Sample:
    args: tuple
    kwargs: dict

    def inputs(self):
        """A copy that an op may write to. It keeps strides, offsets and shared storage."""
        inputs = self.args, self.kwargs
        # `deepcopy` cannot copy a compressed sparse tensor by itself.
        copies = {
            id(leaf): leaf.detach().clone().requires_grad_(leaf.requires_grad)
            for leaf in tree_leaves(inputs)
            if torch.is_tensor(leaf) and leaf.layout != torch.strided
        }
        return copy.deepcopy(tree_map_only(torch.Tensor, _as_leaf, inputs), copies)


@dataclasses.dataclass(frozen=True)
class Case:
    """One entry in one dtype."""

    name: str
    dtype: str
    device: str
    gradients: bool = False
    dynamic: bool = False

    def __str__(self):
        flags = {"gpu": self.device != "cpu", "gradients": self.gradients, "dynamic": self.dynamic}
        return " ".join([self.name, self.dtype, *filter(flags.get, flags)])

    @property
    def op(self):
        return _entries()[self.name].get_op()

    @property
    def is_elementwise(self):
        kinds = _database().UnaryUfuncInfo, _database().BinaryUfuncInfo
        return isinstance(_entries()[self.name], kinds)

    @property
    def is_uninitialised(self):
        return "empty" in self.name.split("_")

    @functools.lru_cache(maxsize=4)  # noqa: B019  # a worker meets each case on every route
    def samples(self, seed):
        """In a seeded order. But for the first, those that hold only scalars or nothing go last."""
        seed = zlib.crc32(f"{seed} {self.name} {self.dtype}".encode())
        torch.manual_seed(seed)
        inputs = _entries()[self.name].sample_inputs(
            self.device, getattr(torch, self.dtype), self.gradients, set_seed=False
        )
        found = [Sample((sample.input, *sample.args), sample.kwargs) for sample in inputs]
        random.Random(seed).shuffle(found)
        return found[:1] + sorted(found[1:], key=_is_trivial)


def all_cases(device, dtypes=None, *, gradients=False, dynamic=False):
    """Each entry in those of `dtypes` that it supports, or by default in its usual ones."""
    cases = []
    for name, entry in _entries().items():
        ask = entry.supported_backward_dtypes if gradients else entry.supported_dtypes
        supported = {str(dtype).removeprefix("torch.") for dtype in ask(device)}
        wanted = [dtype for dtype in dtypes or _usual_dtypes(name, supported) if dtype in supported]
        cases += [Case(name, dtype, device, gradients, dynamic) for dtype in wanted]
    return cases


def _usual_dtypes(name, supported):
    nearest = [dtype for dtype in ("float32", "int64", "complex64") if dtype in supported][:1]
    return [*nearest, "float16", "bfloat16"] if name in LOWERED else nearest


@functools.cache
def _entries():
    return {entry.full_name: entry for entry in _database().op_db}


def _database():
    """Importing it takes seconds and freezes PyTorch's global flags, so it is put off."""
    from torch.testing._internal import common_methods_invocations as database

    # Random ops come wrapped in a function that reseeds, which Dynamo cannot trace.
    database.wrapper_set_seed = _call
    return database


def _as_leaf(tensor):
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


def _is_trivial(sample):
    tensors = [leaf for leaf in tree_leaves(sample.args) if torch.is_tensor(leaf)]
    return bool(tensors) and all(tensor.numel() <= 1 for tensor in tensors)
