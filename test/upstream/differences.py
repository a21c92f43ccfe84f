"""The tests that stock Inductor passes on the CPU and that we do not, each with its reason."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    INSPECTS = enum.auto()  # it reads the generated code, or counts kernels or bytes
    ONLY_INSPECTS = enum.auto()  # and it compares no result, so there is nothing to run again
    ROUNDS = enum.auto()  # its tolerance assumes the order in which the CPU's library sums


class Difference(NamedTuple):
    kind: Kind
    reason: str


_CPP = Difference(Kind.INSPECTS, "it looks for C++ in the generated code")
_COUNT = Difference(Kind.INSPECTS, "it counts the kernels that the CPU would get")
_SUM = Difference(Kind.ROUNDS, "our kernel sums in another order than the CPU's library")
_ONE_KERNEL = Difference(Kind.ONLY_INSPECTS, "it expects no kernel of ours for a matmul")

KNOWN = {
    "test_AllenaiLongformerBase_repro": _CPP,
    "test_cat_extern_kernel": _SUM,
    "test_check_stack_no_cycles": Difference(
        Kind.ONLY_INSPECTS, "it inspects Python's stack, which has the pytest plugin twice"
    ),
    "test_conv2d_backward_channels_last": _SUM,
    "test_deterministic_codegen_with_suffix": _ONE_KERNEL,
    "test_dont_constant_fold": _CPP,
    "test_dropout3": _COUNT,
    "test_dtypeview_float16_float16": Difference(
        Kind.ROUNDS, "as on a GPU, a tiny matmul is a sum whose operands are not rounded first"
    ),
    "test_mm_views": _COUNT,
    "test_neg_index": _CPP,
    "test_remove_no_ops": _SUM,
    "test_require_stride_expanded": _COUNT,
    "test_scheduler_vertical_fusion1": _COUNT,
    "test_slice_scatter_reinplace": _COUNT,
}
