"""Read attention, its masks and its operands from the tape of a model's ops."""
