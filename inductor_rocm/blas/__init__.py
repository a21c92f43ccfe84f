"""The vendor's GEMM libraries: which of them work on a GPU, and how to call a chosen one."""

from inductor_rocm.blas.call import product

__all__ = ["product"]
