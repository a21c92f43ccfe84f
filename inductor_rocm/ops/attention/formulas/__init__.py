"""Masks and biases as formulas of a score's position, which the kernels compute."""
