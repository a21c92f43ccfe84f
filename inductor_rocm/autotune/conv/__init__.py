"""What the tuner needs to know of a convolution."""
