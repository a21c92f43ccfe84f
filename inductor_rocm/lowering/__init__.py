"""From an op in the graph to the kernel that computes it."""
