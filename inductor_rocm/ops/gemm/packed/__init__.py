"""Matmuls whose weights stay packed in memory. docs/internals/packed.md is the guide."""
