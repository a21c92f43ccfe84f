"""Times the emulator on a square fp16 matmul, a few-row fp32 matmul and a small launch.

python benchmarks/emulator_speed.py [arch ...]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "test" / "emulator")]

from emulator_helpers import FAMILIES, build  # noqa: E402
from emulator_kernels import matmul, softmax  # noqa: E402

from inductor_rocm.emulator import Stats  # noqa: E402


def best_time(run: Callable[[], Stats], repeats: int) -> str:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        stats = run()
        times.append(time.process_time() - start)
    return f"{min(times) * 1e3:7.1f} ms {stats.wave_instructions / min(times) / 1e6:5.1f} M/s"


def time_matmul(
    arch: str, dtype: torch.dtype, shape: tuple[int, int, int], tile: tuple[int, int, int]
) -> str:
    (m, n, k), (block_m, block_n, block_k) = shape, tile
    a, b, c = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype), torch.empty(m, n)
    args = a, b, c, m, n, k
    kernel = build(
        matmul, arch, *args, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, PRECISION="ieee"
    )
    grid = m // block_m, n // block_n
    result = best_time(lambda: kernel(grid, *args, check_barriers=False), repeats=2)
    torch.testing.assert_close(c, a.float() @ b.float(), rtol=0, atol=1e-3)
    return result


def time_small_launch(arch: str) -> str:
    x, out = torch.randn(16, 768), torch.empty(16, 768)
    kernel = build(softmax, arch, x, out, 768, BLOCK=1024)
    return best_time(lambda: kernel((16,), x, out, 768, check_barriers=False), repeats=20)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("CPU time of one launch, and millions of wave instructions per second")
    titles = "fp16 512x512x512", "fp32 16x8192x768", "softmax 16x768"
    print(f"{'arch':8}", *(f"{title:>22}" for title in titles))
    for arch in sys.argv[1:] or FAMILIES:
        results = (
            time_matmul(arch, torch.float16, (512, 512, 512), (64, 64, 32)),
            time_matmul(arch, torch.float32, (16, 8192, 768), (16, 64, 32)),
            time_small_launch(arch),
        )
        print(f"{arch:8}", *(f"{result:>22}" for result in results), flush=True)


if __name__ == "__main__":
    main()
