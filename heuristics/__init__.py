"""The target table and pure ranking functions. Imports neither torch nor triton."""

from inductor_rocm.heuristics.gemm import GemmConfig, rank_gemm

__all__ = ["GemmConfig", "rank_gemm"]
