"""The tests that stock Inductor passes on the CPU and that we do not, each with its reason."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    INSPECTS = enum.auto()  # it reads the generated code, or counts kernels or bytes
    ROUNDS = enum.auto()  # its tolerance assumes the order in which the CPU's library sums


class Difference(NamedTuple):
    kind: Kind
    reason: str


_CPP = Difference(Kind.INSPECTS, "it looks for C++ in the generated code")
_COUNT = Difference(Kind.INSPECTS, "it counts the kernels that the CPU would get")
_SUM = Difference(Kind.ROUNDS, "our GEMM sums in another order than the CPU's library")

KNOWN = {
    "test_AllenaiLongformerBase_repro": _CPP,
    "test_cat_extern_kernel": _SUM,
    "test_remove_no_ops": _SUM,
}
