"""The virtual device: CPU tensors, AMD code, and the emulator to run it."""
