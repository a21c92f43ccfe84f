"""Package a transformer block with AOTInductor, and run that package.

INDUCTOR_ROCM_ENABLE=1 python package.py build block.pt2
python package.py run block.pt2    # this needs only PyTorch
"""

import sys

import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package

action, path = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
block = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, norm_first=True)
block, x = block.to(device, torch.half).eval(), torch.randn(8, 512, 1024).to(device, torch.half)

if action == "build":
    aoti_compile_and_package(torch.export.export(block, (x,)), package_path=path)
else:
    with torch.no_grad():
        output, expected = aoti_load_package(path)(x).float(), block(x).float()
    print(f"It differs from eager by {(output - expected).norm() / expected.norm():.1e}.")
