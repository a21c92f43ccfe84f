"""Attention: from `scaled_dot_product_attention` to our ops, and from those to kernels."""
