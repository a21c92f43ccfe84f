"""Generate text with a static cache, which makes transformers compile each decoding step.

INDUCTOR_ROCM_ENABLE=1 python generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The sea is"
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

name, prompt = sys.argv[1:3]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to(device)

compiling = CompileConfig()
compiling._compile_all_devices = True  # only the emulator's CPU tensors need this
result = model.generate(
    **tokenizer(prompt, return_tensors="pt").to(device),
    max_new_tokens=int(sys.argv[3]) if sys.argv[3:] else 32,
    do_sample=False,
    cache_implementation="static",
    compile_config=compiling,
    return_dict_in_generate=True,
    output_logits=True,
)
print(tokenizer.decode(result.sequences[0], skip_special_tokens=True))
