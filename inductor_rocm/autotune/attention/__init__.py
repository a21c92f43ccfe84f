"""Tuning attention: its problems, their operands, and a reference to check against."""
