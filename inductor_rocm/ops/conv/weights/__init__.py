"""The gradient of a convolution's weights, which is a sum over the pixels."""
