"""What the tuner asks of a GEMM."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from inductor_rocm.compat import settings
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.cost import Size
from inductor_rocm.heuristics.gemm.hip import FEW_ROWS, HipGemmConfig, rank_hip_gemm
from inductor_rocm.heuristics.gemm.vector import VectorConfig, rank_vector
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.gemm import hip_launches, launches, libraries
from inductor_rocm.ops.gemm.operands import GemmOperands
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.smaller import ever_smaller
from inductor_rocm.tuning.launch import Launch
from inductor_rocm.tuning.plan import padded, total_bytes
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import AnyTask, Shortlist, Task, serves
from inductor_rocm.tuning.tensors import Tensor
from inductor_rocm.tuning.vendor import call, support
from inductor_rocm.tuning.vendor.prober import Prober

_LEAST_SLICE_BYTES = MIB
_LARGE_FLOPS = 2**28  # below this, splitting K matters more, and only Triton's kernel does


@serves(GemmProblem)
class GemmTask(Task[GemmProblem, GemmConfig]):
    operands_type = GemmOperands
    free_settings = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "split_k")

    def triton_configs(self) -> Sequence[GemmConfig]:
        return self.problem.ranked(self.target)

    def hip_configs(self) -> Sequence[GemmConfig]:
        problem = self.problem
        if not hip_launches.takes(problem) or not settings.can_launch_hip():
            return ()
        size = Size(problem.batch_count, problem.m.value, problem.n.value, problem.k.value)
        fixed_m = not problem.m.dynamic
        if problem.dtype == "fp32":
            ranked = rank_vector(self.target, size, fixed_m)
        else:
            described: Any = {"dtype": problem.dtype, "layout": problem.layout, **size._asdict()}
            ranked = rank_hip_gemm(self.target, fixed_m=fixed_m, **described)
        return [config for config in ranked if problem.can_launch(config, self.target.chip)]

    @functools.cached_property
    def shortlist(self) -> Shortlist:
        """Without a matrix unit, HIP's kernel is several times as fast on a large matmul."""
        triton, hip = found = super().shortlist
        is_first = hip and isinstance(hip[0], VectorConfig) and self.problem.flops >= _LARGE_FLOPS
        return Shortlist(hip, triton) if is_first else found

    def breadth(self, configs: Sequence[GemmConfig]) -> int:
        """HIP's kernel for a few rows builds quickly, and its ranking hardly tells tiles apart."""
        first = configs[0] if configs and configs is self.shortlist.others else None
        return 3 if isinstance(first, HipGemmConfig) and first.block_m <= FEW_ROWS else 1

    def launches(self, config: GemmConfig) -> Sequence[Launch]:
        if isinstance(config, HipGemmConfig):
            return [hip_launches.hip_launch(self.problem, config, self.target.chip)]
        return launches.triton_launches(
            self.problem, config, self.target.chip, launches.dense_template(self.problem)
        )

    def sources(self) -> list[str]:
        hip = [] if self.options.kernels == "triton" else hip_launches.sources(self.problem)
        return [launches.source(self.problem, "dense"), *hip]

    @property
    def takes_siblings(self) -> bool:
        """Whether a kernel in a language that may be used computes several such matmuls."""
        is_hip = self.options.kernels == "hip" and self.about(self.problem.parts()[0]).hip_configs()
        return self.runtime.has_triton and not is_hip

    @property
    def takes_gates(self) -> bool:
        """Only Triton's kernel computes a gated pair."""
        return self.runtime.has_triton and self.options.kernels != "hip"

    def may_gain_apart(self, config: GemmConfig) -> bool:
        """Whether its siblings are also timed one by one, if this is its best config."""
        return True

    @property
    def widenings(self) -> Sequence[AnyTask]:
        """What must write the weights out before a library can read them."""
        return ()

    def arithmetic(self) -> str:
        return self.problem.arithmetic(self.target.chip)

    def rivals(self, prober: Prober) -> Rivals:
        return libraries.gemm_rivals(self.problem, prober) if self.problem.is_plain else Rivals()

    @property
    def library_allowed(self) -> bool:
        return self.options.library_allowed

    def switches(self) -> dict[str, str]:
        options = self.options
        switches = {"blas_library": "none"} if options.blas == "none" else call.switches()
        if request := libraries.requested(options):
            switches["blas_only"] = request[0]
        if options.kernels != "auto":  # other candidates compete
            switches["kernels"] = options.kernels
        return switches

    def stand_ins(self) -> Iterator[GemmProblem]:
        """Where a fused launch does not fit, its matmuls are tuned and launched apart."""
        smaller = ever_smaller(self.problem, self.target, self._operand_bytes)
        return itertools.islice(smaller, None if self.problem.is_plain else 1)

    def family(self) -> str | None:
        """The tokens are M, or K in a weight's gradient."""
        problem = self.problem
        if problem.layout[0] == "c":
            return str(replace(problem, k=problem.k.rounded_up))
        return str(replace(problem, m=problem.m.rounded_up))

    def _operand_bytes(self, problem: GemmProblem) -> int:
        task = self.about(problem)
        return total_bytes(task.arena_tensors().values()) + task.temporary_bytes()

    def check_bytes(self) -> tuple[int, int]:
        """The 8-bit libraries refuse many shapes, and so might refuse a slice of one they take."""
        whole = padded(self.problem.output_bytes)
        return min(whole, _LEAST_SLICE_BYTES) if self.problem.routable else whole, whole

    def temporary_bytes(self) -> int:
        """The dense copies that PyTorch makes of any operands that BLAS cannot address."""

        def copies(part: GemmProblem) -> int:
            factors = (tensor for name, tensor in part.tensors().items() if name in ("a", "b"))
            return sum(tensor.dense_bytes for tensor in factors if not _suits_blas(tensor))

        return max(map(copies, self.problem.parts()))

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.options.blas == "none" else support.workspace_bytes(self.target.chip)


def _suits_blas(tensor: Tensor) -> bool:
    """Whether each matrix is dense along one axis, and does not overlap itself along the other."""
    axes = zip(tensor.strides[-2:], tensor.shape[-2:], strict=True)
    steps = sorted((stride.value, size.value) for stride, size in axes if size.value > 1)
    return not steps or (steps[0][0] == 1 and steps[-1][0] >= (steps[0][1] if steps[1:] else 1))
