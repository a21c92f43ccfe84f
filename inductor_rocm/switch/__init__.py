"""The switch that sends stock Inductor's graphs to us, in a process and its children."""
