"""NVIDIA's GPUs as CUDA describes them, for the tests that rank or build without one."""

from inductor_rocm.heuristics.nvidia import nvidia_device_target
from inductor_rocm.heuristics.targets import MIB


def nvidia(capability, processors, shared, name="NVIDIA", memory_bytes=2**36):
    return nvidia_device_target(
        name=name,
        capability=capability,
        processors=processors,
        threads_per_processor=2048,
        shared_per_block=shared - 1024,
        shared_per_processor=shared,
        clock_ghz=1.98,
        l2_bytes=50 * MIB,
        memory_bytes=memory_bytes,
        bandwidth_gbs=4800,
    )


H200 = nvidia((9, 0), 132, 228 * 1024, name="H200", memory_bytes=140 * 2**30)
