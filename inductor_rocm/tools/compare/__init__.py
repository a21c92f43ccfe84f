"""Eager, stock Inductor and our backend side by side, on a model of the user's or of ours."""
