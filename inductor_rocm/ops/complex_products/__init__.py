"""Products of complex numbers in real arithmetic."""
