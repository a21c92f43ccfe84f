"""Matmuls in which the rows go to different experts: grouped, or picked by an index."""
