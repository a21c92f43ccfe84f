"""A stand-in for ROCm, so that tests can take an AMD GPU's path through the backend without one.

Its libraries have HIP's names and interfaces. Kernels run on the emulator, and the GPU's memory is
the host's. **Its clock is made up, so no time that it gives means anything.**
"""
