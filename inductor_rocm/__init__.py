"""A torch.compile backend for AMD GPUs."""
