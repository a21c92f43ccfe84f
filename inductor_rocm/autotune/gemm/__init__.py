"""What the tuner needs to know of a matrix product."""
