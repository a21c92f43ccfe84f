"""The target table and pure ranking functions. Imports neither torch nor triton."""

from inductor_rocm.heuristics.config import GemmConfig
from inductor_rocm.heuristics.gemm import rank_gemm

__all__ = ["GemmConfig", "rank_gemm"]
