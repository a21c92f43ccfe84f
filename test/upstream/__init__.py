"""PyTorch's own tests of Inductor, run through our backend. `upstream_suite.py` is the command."""
