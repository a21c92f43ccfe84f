"""The target table and pure ranking functions. Imports neither torch nor triton."""

from inductor_rocm.heuristics.attention import rank_attention
from inductor_rocm.heuristics.attention_problem import head_parts
from inductor_rocm.heuristics.config import AttentionConfig, GemmConfig
from inductor_rocm.heuristics.gemm import rank_gemm

__all__ = ["AttentionConfig", "GemmConfig", "head_parts", "rank_attention", "rank_gemm"]
