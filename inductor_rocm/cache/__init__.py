"""The tuning cache. Imports neither torch nor triton."""
