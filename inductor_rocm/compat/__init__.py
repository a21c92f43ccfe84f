"""Every private import from torch or Triton, every patch, and every version difference."""
