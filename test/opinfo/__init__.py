"""Run PyTorch's OpInfo database through the backend. docs/operators.md has the rules."""
