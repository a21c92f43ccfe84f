"""Draw a picture with Flux, whose transformer comes from a GGUF file and stays packed.

INDUCTOR_ROCM_ENABLE=1 python gguf_image.py black-forest-labs/FLUX.1-schnell flux.gguf "A fox"
"""

import sys

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel, GGUFQuantizationConfig

name, file, prompt = sys.argv[1:4]
side = int(sys.argv[4]) if sys.argv[4:] else 1024
transformer = FluxTransformer2DModel.from_single_file(
    file,
    config=name,
    subfolder="transformer",
    quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
    torch_dtype=torch.bfloat16,
)
pipeline = FluxPipeline.from_pretrained(name, transformer=transformer, torch_dtype=torch.bfloat16)
pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
pipeline.transformer.compile_repeated_blocks(fullgraph=True)  # each kind of block compiles once

(image,) = pipeline(
    prompt,
    height=side,
    width=side,
    num_inference_steps=4,
    max_sequence_length=min(side // 4, 256),
    generator=torch.Generator().manual_seed(0),
).images
image.save("image.png")
